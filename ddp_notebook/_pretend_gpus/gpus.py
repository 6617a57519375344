"""Where tensors are. The checks ask this, so that they read real and pretend GPUs alike."""

import contextlib
from collections.abc import Iterator

import torch

from ddp_notebook._pretend_gpus.operations import Place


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
