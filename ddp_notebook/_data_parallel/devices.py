"""What differs between DataParallel on real GPUs and its rehearsal on pretend ones."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ddp_notebook import _pretend_gpus
from ddp_notebook._code import frames
from ddp_notebook._internals import patching
from ddp_notebook._pretend_gpus.operations import Place

_parallel_apply = nn.DataParallel.parallel_apply
_WRAPPERS = frozenset({"DataParallel", "data_parallel"})


def place(tensor: torch.Tensor) -> Place:
    return index if (index := tensor.get_device()) >= 0 else None


def apply(parallel: Any, replicas: Sequence[Any], inputs: Any, kwargs: Any) -> list[Any]:
    """A rehearsal runs one replica after another, so that every run finds the same."""
    if not _pretend_gpus.current:
        return _parallel_apply(parallel, replicas, inputs, kwargs)
    outputs = []
    for gpu, replica, args, named in zip(parallel.device_ids, replicas, inputs, kwargs, strict=False):
        with torch.cuda.device(gpu):
            outputs.append(replica(*(args if isinstance(args, (list, tuple)) else (args,)), **named))
    return outputs


@contextlib.contextmanager
def shown_only_to_data_parallel(count: int, is_inside: Callable[[], bool]) -> Iterator[None]:
    """`if torch.cuda.device_count() > 1: model = DataParallel(model)` should wrap. Code that picks NCCL or a
    Lightning accelerator by the same question must choose as it does in a trial on the CPU."""

    def visible() -> int:
        callers = list(frames.callers())
        may_wrap = any(frames.runs_users_code(each) and _WRAPPERS & set(each.f_code.co_names) for each in callers)
        return count if is_inside() or (may_wrap and frames.runs_users_code(callers[0])) else 0

    with contextlib.ExitStack() as patches:
        for module in (torch.cuda, torch.accelerator):
            patches.enter_context(patching.wrap((module, "is_available"), lambda _: visible() > 0, below=True))
            patches.enter_context(patching.wrap((module, "device_count"), lambda _: visible(), below=True))
        yield
