"""Folds a tensor with random signs into a few numbers.

Folding is linear and nearly keeps lengths, so sums and distances of folds stand for those of the tensors.
"""

import functools

import torch
from torch.nn import functional

from ddp_notebook._protocol.measures import BUCKETS


def fold(tensor: torch.Tensor | None) -> torch.Tensor:
    """On the tensor's own device."""
    if tensor is None:
        return torch.zeros(BUCKETS)
    dense = tensor.detach().to_dense()
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten().float()
    rows, rest = divmod(len(flat), BUCKETS)
    folded = functional.pad(flat[len(flat) - rest :], (0, BUCKETS - rest))
    if rows:
        with torch.autocast(flat.device.type, enabled=False):
            folded += _signs(rows, flat.device) @ flat[: len(flat) - rest].view(rows, BUCKETS)
    return folded


@functools.lru_cache(maxsize=256)
def _signs(count: int, device: torch.device) -> torch.Tensor:
    drawn = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (drawn * 2 - 1).to(device, torch.float32)
