"""The five kernels of `SyncBatchNorm`, which torch has for CUDA alone. Like those, they sum halves in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def _other_dimensions(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def _stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(batch), _other_dimensions(batch), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    batch: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = _wide(counts).sum()
    shares = (_wide(counts) / total).unsqueeze(1)
    mean = (means * shares).sum(0)
    variance = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(
    batch: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    result = (batch - _by_channel(mean, batch)) * _by_channel(scale, batch)
    return (result if bias is None else result + _by_channel(bias, batch)).to(batch.dtype)


def _backward_sums(
    gradient: Tensor, batch: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    plain = _wide(gradient).sum(_other_dimensions(batch))
    centred = (gradient * (batch - _by_channel(mean, batch))).sum(_other_dimensions(batch))
    dtype = mean.dtype if weight is None else weight.dtype
    return plain, centred, (centred * invstd).to(dtype), plain.to(dtype, copy=True)


def _backward(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total, scale = counts.sum(), invstd if weight is None else invstd * weight
    through_variance = (batch - _by_channel(mean, batch)) * _by_channel(invstd.square() * centred / total, batch)
    return ((gradient - _by_channel(plain / total, batch) - through_variance) * _by_channel(scale, batch)).to(
        batch.dtype
    )


KERNELS: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward,
}
