"""The usual fused kernels of DeepSpeed, apex, flash-attn and torch itself, in plain torch."""

import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ddp_notebook._code import frames
from ddp_notebook._internals import names, patching
from ddp_notebook._internals.lookup import Name
from ddp_notebook._pretend_gpus import attention
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.stand_ins import nothing, wrap


def install(mode: Pretence) -> None:
    def note(what: str) -> None:
        mode.note(f"Plain torch stood in for {what}, for want of a real GPU.")

    def stand_in(name: Name, what: str, plain: Callable[..., object]) -> None:
        def call(original: object, *args: object, **kwargs: object) -> object:
            note(what)
            return plain(*args, **kwargs)

        wrap(name, call)

    def choose_attention(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        asked = args[0] if args else kwargs.pop("attn_implementation")
        if "flash" in str(asked):
            note(asked)
        return original(model, "sdpa" if "flash" in str(asked) else asked, *args[1:], **kwargs)

    def build(original: Callable[..., object], builder: Any, *args: object, **kwargs: object) -> object:
        if builder.name not in ("fused_adam", "cpu_adam"):
            return original(builder, *args, **kwargs)
        note("DeepSpeed's compiled Adam")
        kernels = ModuleType(type(builder).__module__)  # so that one which is missing counts as our limit
        vars(kernels).update(multi_tensor_adam=_adam_for_lists, adam_update=_offloaded_adam)
        vars(kernels).update(create_adam=_create_offloaded, destroy_adam=nothing)
        vars(kernels).update(adam_copy_supported=bool, adam_grad_scale_supported=bool)
        return kernels

    def fill(module: ModuleType) -> None:
        if contents := _MODULES[module.__name__]:
            note(module.__name__)
        vars(module).update(contents)

    wrap(names.DEEPSPEED_BUILD, build)
    stand_in(names.VARLEN_ATTENTION, "varlen_attn's kernel", attention.varlen)
    stand_in(names.FLEX_ATTENTION, "FlexAttention's kernel", attention.flex)
    stand_in(names.TORCHTITAN_MAY_CAPTURE, "torchtitan's CUDA graphs", lambda: False)
    stand_in(names.TORCHTITAN_CAPTURE, "torchtitan's CUDA graphs", lambda function: function)
    wrap(names.TRANSFORMERS_ATTENTION, choose_attention)
    wrap("transformers.utils.import_utils:is_triton_available", lambda *_, **__: False)  # so that plain torch is taken
    sys.meta_path.append(_WhereNotInstalled())
    for name in _MODULES:
        patching.when_imported(name, fill)


def hear_of_uses(on_use: Callable[[], None]) -> None:
    """On the CPU, these would fail or do something else than they will on GPUs."""

    def start_deepspeed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        on_use()
        return original(*args, **kwargs)

    def choose_attention(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        if "flash" in str(args[0] if args else kwargs.get("attn_implementation")):
            on_use()
        return original(model, *args, **kwargs)

    wrap(names.TRANSFORMERS_ATTENTION, choose_attention)
    for name in ("initialize", "init_distributed"):
        wrap(f"deepspeed:{name}", start_deepspeed)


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
    if attention.needs_no_values:  # the real kernel makes no copies
        return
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


_IMPORTING = ("importlib._bootstrap", "_frozen_importlib", "importlib.util", "wrapt")
_DECOUPLED: dict[int, bool] = {}  # by offloaded optimizer, whether it is AdamW
_FLASH: dict[str, Callable[..., Tensor]] = {
    "flash_attn_func": attention.flash,
    "flash_attn_varlen_func": attention.flash_ragged,
    "flash_attn_qkvpacked_func": lambda qkv, *args, **kwargs: attention.flash(*qkv.unbind(2), *args, **kwargs),
    "flash_attn_kvpacked_func": lambda q, kv, *args, **kwargs: attention.flash(q, *kv.unbind(2), *args, **kwargs),
}
_NORMS = {f"{mixed}Fused{kind.__name__}": _norm(kind) for mixed in ("", "Mixed") for kind in (nn.LayerNorm, nn.RMSNorm)}
_MODULES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("flash_attn", "flash_attn.flash_attn_interface"), _FLASH),
    **dict.fromkeys(("apex.normalization", "apex.normalization.fused_layer_norm"), _NORMS),
    "apex.optimizers": {"FusedAdam": FusedAdam},
    "apex": {},
}
