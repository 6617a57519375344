"""The only three steps of `nn.DataParallel` that need real GPUs. The rest of it stays torch's own."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ddp_notebook._internals import names, patching
from ddp_notebook._pretend_gpus.mode import Pretence

ON_THE_CPU = "Gather function not implemented for CPU tensors"


def install(mode: Pretence) -> None:
    patching.replace(names.SCATTER, SimpleNamespace(apply=_scatter))
    patching.replace(names.GATHER, SimpleNamespace(apply=_gather))
    patching.replace(names.REPLICATE_TENSORS, _broadcast)


def _scatter(gpus: Sequence[Any], sizes: Any, dim: int, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    chunks = tensor.chunk(len(gpus), dim) if sizes is None else tensor.split(sizes, dim)
    return tuple(chunk.to(gpu) for chunk, gpu in zip(chunks, gpus, strict=False))


def _gather(gpu: Any, dim: int, *tensors: torch.Tensor) -> torch.Tensor:
    if any(tensor.is_cpu for tensor in tensors):
        raise AssertionError(ON_THE_CPU)
    moved = [tensor.to("cpu" if gpu == -1 else gpu) for tensor in tensors]
    return torch.stack(moved) if dim == 0 and not any(tensor.dim() for tensor in tensors) else torch.cat(moved, dim)


def _broadcast(tensors: Sequence[torch.Tensor], gpus: Sequence[int], detach: bool = False) -> list[list[torch.Tensor]]:
    """As in torch, the first replica shares the original's memory, so its writes in place stay."""
    if detach:
        return [list(tensors), *([tensor.detach().to(gpu) for tensor in tensors] for gpu in gpus[1:])]
    return [[_Copy.apply(tensor, gpu) for tensor in tensors] for gpu in gpus]  # type: ignore[no-untyped-call]


class _Copy(torch.autograd.Function):
    """Unlike torch's views and moves, it passes sparse gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, gpu: int) -> torch.Tensor:
        return tensor.detach().to(gpu)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
