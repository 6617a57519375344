"""Where tensors are. The checks ask this, so that they read real and pretend GPUs alike."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ddp_notebook._pretend_gpus.operations import Place

_parallel_apply = nn.DataParallel.parallel_apply
_init = nn.DataParallel.__init__


def describe(place: Place) -> str:
    return "the CPU" if place is None else f"cuda:{place}"


class Gpus:
    """Real ones."""

    def __init__(self, count: int) -> None:
        self.count = count

    def place(self, tensor: torch.Tensor) -> Place:
        return tensor.device.index if tensor.is_cuda else None

    def put(self, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        return tensor.to("cpu" if place is None else f"cuda:{place}")

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        yield

    def build(self, parallel: Any, module: nn.Module, device_ids: Any, output_device: Any, dim: int) -> None:
        """`DataParallel.__init__`, on these GPUs."""
        _init(parallel, module, range(self.count) if device_ids is None else device_ids, output_device, dim)

    def prepare(self, parallel: Any) -> None:
        """Called before each forward pass."""

    def apply(self, parallel: Any, replicas: Sequence[Any], inputs: Any, kwargs: Any) -> list[Any]:
        return _parallel_apply(parallel, replicas, inputs, kwargs)
