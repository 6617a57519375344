"""The attention kernels that only CUDA has, in plain torch: flash-attn's, `varlen_attn` and FlexAttention."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ddp_notebook._pretend_gpus.gaps import NeedsRealCuda

needs_no_values = False  # an estimate wants the memory of a fused kernel, which makes no mask and keeps no scores


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    deterministic: bool = False,
    **options: Any,
) -> Tensor:
    """Each has the shape (batch, positions, heads, features). The last query lines up with the last key."""
    if unknown := [name for name, value in options.items() if isinstance(value, Tensor) or value]:
        raise NeedsRealCuda(f"flash-attn's {unknown[0]} has no stand-in")
    if not q.is_cuda or q.element_size() != 2:
        raise RuntimeError("FlashAttention takes only fp16 and bf16 tensors on a GPU")
    if needs_no_values:
        return _fused(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal).transpose(1, 2)
    queries, keys = q.size(1), k.size(1)
    left, right = (max(queries, keys) if size < 0 else size for size in window_size)
    allowed = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries + right * (not causal))
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    allowed = allowed.triu(keys - queries - left)
    mixed = nn.functional.scaled_dot_product_attention(
        q, k, v, allowed, dropout_p, scale=softmax_scale, enable_gqa=True
    )
    return mixed.transpose(1, 2).contiguous()


def flash_ragged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    spans = zip(itertools.pairwise(cu_seqlens_q.tolist()), itertools.pairwise(cu_seqlens_k.tolist()), strict=True)
    parts = (flash(q[None, a:b], k[None, c:d], v[None, c:d], *args, **kwargs) for (a, b), (c, d) in spans if b > a)
    return torch.cat([part[0] for part in parts])


def varlen(*args: Any, scale: float | None = None, **options: Any) -> Tensor:
    same = {name: options[name] for name in options.keys() - {"enable_gqa", "num_splits"}}
    return flash_ragged(*args, softmax_scale=scale, **same)


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    return_aux: Any = None,
) -> Any:
    """The user's functions are written for one score. They get all of them, with indices that broadcast."""
    if needs_no_values:
        scores = query.new_zeros(*query.shape[:3], 1, dtype=torch.float32)
        return _with_extras(_fused(query, key, value, block_mask is not None), scores, return_lse, return_aux)
    key, value = (
        each.repeat_interleave(query.size(1) // each.size(1) if enable_gqa else 1, 1) for each in (key, value)
    )
    with torch.autocast("cuda", enabled=False):
        scores = query.float() @ key.float().mT * (query.size(-1) ** -0.5 if scale is None else scale)
    indices = [torch.arange(size, device=query.device).view(-1, *[1] * (3 - n)) for n, size in enumerate(scores.shape)]
    if score_mod is not None:
        scores = score_mod(scores, *indices)
    if block_mask is not None:
        blocks = block_mask.to_dense()[
            ..., indices[2] // block_mask.BLOCK_SIZE[0], indices[3] // block_mask.BLOCK_SIZE[1]
        ]
        scores = scores.masked_fill(~(blocks.bool() & block_mask.mask_mod(*indices)), -torch.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    output = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0).to(value.dtype) @ value
    return _with_extras(output, scores, return_lse, return_aux)


def _with_extras(output: Tensor, scores: Tensor, return_lse: bool, return_aux: Any) -> Any:
    if return_aux is None:
        return (output, scores.logsumexp(-1)) if return_lse else output
    extras = scores.logsumexp(-1) if return_aux.lse else None, scores.amax(-1) if return_aux.max_scores else None
    return output, sys.modules[type(return_aux).__module__].AuxOutput(*extras)


def _fused(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    """It avoids what would lead torch to the plain formula."""
    if key.size(1) != query.size(1) and (value.element_size() > 2 or value.size(-1) != query.size(-1)):
        key, value = (each.repeat_interleave(query.size(1) // each.size(1), 1) for each in (key, value))
    is_causal = is_causal and query.size(2) == key.size(2)
    return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=True)
