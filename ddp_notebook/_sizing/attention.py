"""Chooses the kernel that CUDA would for `scaled_dot_product_attention`, by the rules of torch's sdp_utils.cpp.

The plain formula keeps every score, and the others do not. They still differ: in how they lay out their result, and
in whether a policy of selective checkpointing names them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ddp_notebook._internals import names

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_AMPERE, _HOPPER = (8, 0), (9, 0)
_LARGEST_FLASH_HEAD, _LARGEST_CUDNN_HEAD = 256, 128
_CUDNN_DROPOUT_STEPS = 16
_USUAL_ORDER = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]


class AttentionCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    dropout: float = 0.0
    is_causal: bool = False


def attend(capability: tuple[int, int], *args: Any, **options: Any) -> Any:
    call, scale = AttentionCall(*args), options.get("scale")
    (query, key, _, mask, *rest), given = call, call[:3]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=query.dtype))
    possible = _possible(call, capability, shares_keys=bool(options.get("enable_gqa")))
    match next((kernel for kernel in _order(capability) if possible.get(kernel)), None):
        case SDPBackend.FLASH_ATTENTION:
            return _aten._scaled_dot_product_flash_attention(*given, *rest, scale=scale)[0]
        case SDPBackend.CUDNN_ATTENTION:
            return _aten._scaled_dot_product_cudnn_attention(*given, mask, True, *rest, scale=scale)[0]
        case SDPBackend.EFFICIENT_ATTENTION:
            bias = None if mask is None else mask.expand(*query.shape[:3], key.size(2))
            return _aten._scaled_dot_product_efficient_attention(*given, bias, True, *rest, scale=scale)[0]
    return _aten._scaled_dot_product_attention_math(*given, mask, *rest, **options)[0]


def _order(capability: tuple[int, int]) -> list[SDPBackend]:
    order = [SDPBackend(number) for number in names.ATTENTION_ORDER.value()]
    prefers_cudnn = capability >= _HOPPER and torch.__version__ >= "2.11" and order[:4] == _USUAL_ORDER
    return [SDPBackend.CUDNN_ATTENTION, *order] if prefers_cudnn else order


def _possible(call: AttentionCall, capability: tuple[int, int], *, shares_keys: bool) -> dict[SDPBackend, bool]:
    (query, key, value, mask, dropout, is_causal), given, flags = call, call[:3], torch.backends.cuda
    if not all(each.dim() == 4 and each.stride(-1) == 1 and each.dtype == query.dtype for each in given):
        return {}
    has_all_heads, is_recent = query.size(1) == key.size(1), capability >= _AMPERE
    if len(query) != len(key) or not (has_all_heads or shares_keys):
        return {}
    is_aligned = all(each.size(-1) * each.element_size() % 16 == 0 for each in given)
    is_half = is_recent and query.dtype in _HALVES
    flash = is_half and mask is None and query.size(-1) == value.size(-1) <= _LARGEST_FLASH_HEAD
    flash = flash and not (is_causal and query.size(2) != key.size(2))
    cudnn = is_half and is_aligned and max(query.size(-1), value.size(-1)) <= _LARGEST_CUDNN_HEAD
    cudnn = cudnn and not (dropout * _CUDNN_DROPOUT_STEPS % 1 or (mask is not None and mask.requires_grad))
    efficient = is_aligned and (is_half or query.dtype in (torch.float32, torch.float16))
    efficient = efficient and (has_all_heads or torch.__version__ >= "2.14")
    return {
        SDPBackend.FLASH_ATTENTION: flash and flags.flash_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: cudnn and flags.cudnn_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: efficient and flags.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: flags.math_sdp_enabled(),
    }
