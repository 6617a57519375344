"""Where CUDA keeps other tensors for the backward pass than the CPU does, the rank does as CUDA would."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ddp_notebook._internals import names, patching, torch_dispatch
from ddp_notebook._pretend_gpus import answers, attention, gaps
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._protocol.sizing import Sizing
from ddp_notebook._sizing.attention import attend
from ddp_notebook._sizing.trace import MemoryTrace

_aten = torch.ops.aten
_is_autocast_enabled = torch.is_autocast_enabled


def install(sizing: Sizing, pretence: Pretence, trace: MemoryTrace) -> None:
    def variant(name: str) -> Callable[..., Any] | None:
        if name.startswith("conv") and name.endswith("d"):
            return convolve
        if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            return recur
        return _cross_entropy if name == "cross_entropy" else None

    def convolve(run: Any, func: Any, gpu: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
        """Pretend GPUs would widen it to float32."""
        trace.assume("cuDNN's workspaces for convolutions are not counted. It takes smaller ones when memory is short.")
        return gaps.run_operation(func, gpu, args, kwargs)

    def recur(run: Any, func: Any, gpu: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
        trace.assume("Recurrent layers were counted as the CPU runs them. cuDNN keeps other tensors for them.")
        with torch.backends.mkldnn.flags(enabled=False):
            return run(func, gpu, args, kwargs)

    def properties(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        told = dataclasses.replace(original(*args, **kwargs), total_memory=sizing.capacity, name=sizing.gpu_name)
        vars(told)["major"], vars(told)["minor"] = sizing.capability
        return told

    def free_and_total(device: object = None) -> tuple[int, int]:
        return max(sizing.capacity - torch.cuda.memory_allocated(), 0), sizing.capacity

    patching.replace(names.TRUNCATED_NORMAL, _draw_once)
    pretence.variants.append(variant)
    attention.needs_no_values = True
    patching.wrap((torch.cuda, "get_device_properties"), properties)
    patching.replace_in(
        answers.modules(),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), free_and_total),
        empty_cache=lambda: trace.emptied.append(trace.tick()),
    )
    torch_dispatch.replace_composite(_aten.dropout.default, _dropout)
    torch_dispatch.replace_composite(
        _aten.scaled_dot_product_attention.default, functools.partial(attend, sizing.capability)
    )
    if hasattr(_aten, "_fused_rms_norm_backward"):  # from torch 2.9
        torch_dispatch.replace_composite(_aten.rms_norm.default, _rms_norm)


def _draw_once(tensor: Tensor, mean: float, std: float, low: float, high: float, generator: Any = None) -> Tensor:
    """Newer versions of torch draw again until every value is in range, which made-up ones never are."""
    with torch.no_grad():
        return tensor.normal_(mean, std, generator=generator).clamp_(low, high)


def _dropout(tensor: Tensor, share: float, is_training: bool) -> Any:
    """CUDA's mask has one byte for each element."""
    if is_training and 0 < share < 1 and tensor.numel():
        return torch.native_dropout(tensor, share, True)[0]
    return torch_dispatch.run_composite(_aten.dropout.default, (tensor, share, is_training), {})


class _FusedRmsNorm(torch.autograd.Function):
    """It allocates and keeps what CUDA's kernel does, and its values mean nothing."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, weight: Tensor | None) -> Tensor:
        context.save_for_backward(tensor, weight)
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        _, weight = context.saved_tensors
        return gradient.clone(), weight.clone() if context.needs_input_grad[1] else None


def _rms_norm(tensor: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    is_fused = weight is None or (weight.dtype == tensor.dtype and list(weight.shape) == shape)
    if is_fused and list(tensor.shape[-len(shape) :]) == shape:
        return _FusedRmsNorm.apply(tensor, weight)  # type: ignore[no-untyped-call]
    return torch_dispatch.run_composite(_aten.rms_norm.default, (tensor, shape, weight, eps), {})


def _cross_entropy(run: Any, func: Any, gpu: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """The CPU's autocast widens the scores. CUDA's has no rule for this, and widens their logarithms for `nll_loss`."""
    options = dict(kwargs)  # torch passes on the scores and the target by position, and all else by name
    (scores, target), is_smoothed = args, options.pop("label_smoothing", 0)
    if gpu is None or not _is_autocast_enabled("cpu") or target.is_floating_point() or is_smoothed:
        return run(func, gpu, args, kwargs)
    return run(nn.functional.nll_loss, gpu, (scores.log_softmax(min(1, scores.dim() - 1)).float(), target), options)
