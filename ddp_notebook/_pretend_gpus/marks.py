"""Where a tensor stands for being. The mark is on its memory, so views share it, and it ends with them.

Memory that C++ made out of sight has no mark. It goes with any device, so that a lost mark raises no false alarm.
"""

import collections
from typing import Any

import torch

from ddp_notebook._code import frames
from ddp_notebook._internals import torch_cuda

ATTRIBUTE = "_ddp_notebook_mark"
_PLAIN = (torch.Tensor, torch.nn.Parameter)

allocated: collections.Counter[int] = collections.Counter()  # bytes, by GPU
peak: collections.Counter[int] = collections.Counter()


class OnCpu:
    gpu = None

    def __init__(self, origin: frames.Place | None = None, *, is_pinned: bool = False) -> None:
        self.origin, self.is_pinned = origin, is_pinned


class OnGpu:
    __slots__ = ("_size", "gpu")

    def __init__(self, gpu: int, size: int = 0) -> None:
        self.gpu, self._size = gpu, size
        total = allocated[gpu] = allocated[gpu] + size
        if total > peak[gpu]:
            peak[gpu] = total

    def __del__(self) -> None:
        allocated[self.gpu] -= self._size

    def __reduce__(self) -> Any:
        """A sparse tensor has no one memory, and carries its mark among its attributes. No file may need this class."""
        return type(None), ()


OnCpu.__reduce__ = OnGpu.__reduce__  # type: ignore[assignment,method-assign]
Mark = OnCpu | OnGpu


def memory_of(tensor: torch.Tensor) -> Any:
    if type(tensor) in _PLAIN:
        return torch_cuda.memory_of(tensor)
    with torch_cuda.without_modes():
        inner = torch_cuda.inner_tensor(tensor)
        return torch_cuda.memory_of(tensor) if inner is None else memory_of(inner)


def of(tensor: torch.Tensor) -> Mark | None:
    return getattr(memory_of(tensor), ATTRIBUTE, None)


def gpu_of(tensor: torch.Tensor) -> int | None:
    mark = of(tensor)
    return mark.gpu if mark else None


def put(memory: Any, like: Mark) -> None:
    if like.gpu is not None:
        like = OnGpu(like.gpu, memory.nbytes() if type(memory) is torch.UntypedStorage else 0)
    setattr(memory, ATTRIBUTE, like)


def pass_on(result: object, like: Mark) -> None:
    """To every tensor in `result` whose memory is new."""
    if isinstance(result, torch.Tensor):
        memory = memory_of(result)
        if getattr(memory, ATTRIBUTE, None) is None and not result.is_meta:
            put(memory, like)
    elif isinstance(result, (list, tuple)):
        for item in result:
            pass_on(item, like)
