"""The usual fused kernels of DeepSpeed, apex, flash-attn and torch itself, in plain torch."""

import functools
import importlib.machinery
import itertools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ddp_notebook._code import frames
from ddp_notebook._internals import names, patching
from ddp_notebook._pretend_gpus.gaps import NeedsRealCuda
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.stand_ins import nothing, wrap


def install(mode: Pretence) -> None:
    def note(what: str) -> None:
        mode.note(f"Plain torch stood in for {what}, for want of a real GPU.")

    def load(kernels: object, original: object, *args: object, **kwargs: object) -> object:
        note("DeepSpeed's compiled Adam")
        return kernels

    def choose_attention(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        asked = args[0] if args else kwargs.pop("attn_implementation")
        if "flash" in str(asked):
            note(asked)
        return original(model, "sdpa" if "flash" in str(asked) else asked, *args[1:], **kwargs)

    def attend_raggedly(original: object, *args: Any, scale: float | None = None, **options: Any) -> Tensor:
        note("varlen_attn's kernel")
        same = {name: options[name] for name in options.keys() - {"enable_gqa", "num_splits"}}
        return _ragged_attention(*args, softmax_scale=scale, **same)

    def refuse_graphs(original: object) -> bool:
        note("torchtitan's CUDA graphs")
        return False

    def fill(module: ModuleType) -> None:
        if contents := _MODULES[module.__name__]:
            note(module.__name__)
        vars(module).update(contents)

    wrap(names.DEEPSPEED_FUSED_ADAM, functools.partial(load, SimpleNamespace(multi_tensor_adam=_adam_for_lists)))
    offloaded = SimpleNamespace(create_adam=_create_offloaded, destroy_adam=nothing, adam_update=_offloaded_adam)
    wrap(names.DEEPSPEED_CPU_ADAM, functools.partial(load, offloaded))
    wrap(names.TRANSFORMERS_ATTENTION, choose_attention)
    wrap(names.VARLEN_ATTENTION, attend_raggedly)
    wrap(names.TORCHTITAN_GRAPHS, refuse_graphs)
    sys.meta_path.append(_WhereNotInstalled())
    for name in _MODULES:
        patching.when_imported(name, fill)


class _WhereNotInstalled:
    """Only for the user's own imports. A library has other ways, and would want more of these packages."""

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _MODULES:
            return None
        importers = (
            each for each in frames.callers() if not str(each.f_globals.get("__name__")).startswith(_IMPORTING)
        )
        is_users = frames.runs_users_code(next(importers))
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_users else None  # type: ignore[arg-type]

    create_module = exec_module = nothing


def _adam(
    tensors: Sequence[Tensor],
    step: float,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
    *flags: bool,
) -> None:
    (gradient, weight, mean, square), (is_decoupled, corrects_bias) = (tensor.data for tensor in tensors), flags
    gradient = gradient.float() if is_decoupled else gradient.float() + decay * weight
    mean.lerp_(gradient.to(mean.dtype), 1 - betas[0])
    square.lerp_(gradient.square().to(square.dtype), 1 - betas[1])
    first, second = (1 - beta**step if corrects_bias else 1 for beta in betas)
    weight.mul_(1 - lr * decay * is_decoupled).addcdiv_(mean, (square / second).sqrt() + eps, value=-lr / first)


def _adam_for_lists(chunk: int, overflow: Tensor, lists: Sequence[Sequence[Tensor]], *numbers: Any) -> None:
    lr, beta1, beta2, eps, step, is_decoupled, corrects_bias, decay = numbers
    for tensors in zip(*lists, strict=True):
        _adam(tensors, step, lr, (beta1, beta2), eps, decay, is_decoupled, corrects_bias)


def _create_offloaded(key: int, *settings: Any) -> None:
    _DECOUPLED[key] = settings[5]


def _offloaded_adam(key: int, *arguments: Any) -> None:
    step, lr, beta1, beta2, eps, decay, corrects_bias, weight, gradient, mean, square = arguments
    _adam((gradient, weight, mean, square), step, lr, (beta1, beta2), eps, decay, _DECOUPLED[key], corrects_bias)


class FusedAdam(torch.optim.Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        **options: object,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction})
        self.adam_w_mode = adam_w_mode

    def step(self, closure: Any = None) -> Any:
        loss = closure and closure()
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            numbers = [group[name] for name in ("step", "lr", "betas", "eps", "weight_decay")]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                moments = [state.setdefault(name, torch.zeros_like(weight)) for name in ("exp_avg", "exp_avg_sq")]
                _adam((weight.grad, weight, *moments), *numbers, self.adam_w_mode, group["bias_correction"])
        return loss


def _norm(kind: Any) -> type:
    def initialise(
        self: Any, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, **_: Any
    ) -> None:
        kind.__init__(self, normalized_shape, eps, elementwise_affine)

    return type(f"Fused{kind.__name__}", (kind,), {"__init__": initialise, "__module__": "apex.normalization"})


def _attention(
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
    queries, keys = q.size(1), k.size(1)
    left, right = (max(queries, keys) if size < 0 else size for size in window_size)
    allowed = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries + right * (not causal))
    heads = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return (
        nn.functional.scaled_dot_product_attention(
            *heads,
            allowed.triu(keys - queries - left),
            dropout_p,
            scale=softmax_scale,
            enable_gqa=True,  # type: ignore[call-arg,arg-type]
        )
        .transpose(1, 2)
        .contiguous()
    )


def _ragged_attention(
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
    parts = (_attention(q[None, a:b], k[None, c:d], v[None, c:d], *args, **kwargs) for (a, b), (c, d) in spans if b > a)
    return torch.cat([part[0] for part in parts])


_IMPORTING = ("importlib._bootstrap", "_frozen_importlib", "importlib.util", "wrapt")
_DECOUPLED: dict[int, bool] = {}  # by offloaded optimizer, whether it is AdamW
_FLASH: dict[str, Callable[..., Tensor]] = {
    "flash_attn_func": _attention,
    "flash_attn_varlen_func": _ragged_attention,
    "flash_attn_qkvpacked_func": lambda qkv, *args, **kwargs: _attention(*qkv.unbind(2), *args, **kwargs),
    "flash_attn_kvpacked_func": lambda q, kv, *args, **kwargs: _attention(q, *kv.unbind(2), *args, **kwargs),
}
_NORMS = {f"{mixed}Fused{kind.__name__}": _norm(kind) for mixed in ("", "Mixed") for kind in (nn.LayerNorm, nn.RMSNorm)}
_MODULES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("flash_attn", "flash_attn.flash_attn_interface"), _FLASH),
    **dict.fromkeys(("apex.normalization", "apex.normalization.fused_layer_norm"), _NORMS),
    "apex.optimizers": {"FusedAdam": FusedAdam},
    "apex": {},
}
