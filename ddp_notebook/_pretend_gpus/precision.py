"""Autocast for CUDA, done by the CPU's; and kernels that only CUDA has, written with those that the CPU has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ddp_notebook._internals import patching, torch_cuda
from ddp_notebook._pretend_gpus import attention, batch_norm, operations
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.stand_ins import wrap

_is_autocast_enabled = torch.is_autocast_enabled
_HALVES = (torch.float16, torch.bfloat16)
_CONVOLUTIONS = frozenset(f"conv{kind}{size}d" for kind in ("", "_transpose") for size in (1, 2, 3))


def install(mode: Pretence) -> None:
    mode.variants.append(_kernel)
    if not mode.is_strict:
        return
    mode.variants.append(_under_autocast)
    for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
        original = getattr(torch, name)
        wrap((torch, name), _on_the_cpu)
        torch_cuda.let_scripts_call(getattr(torch, name), like=original)
    torch.set_autocast_dtype("cpu", torch.float16)  # CUDA's default
    patching.replace_in((torch,), get_autocast_gpu_dtype=functools.partial(torch.get_autocast_dtype, "cuda"))


def _on_the_cpu(original: Callable[..., Any], *args: Any) -> Any:
    """With no device type, these mean CUDA."""
    if args and isinstance(args[0], str):
        return original("cpu" if args[0] == "cuda" else args[0], *args[1:])
    return original("cpu", *args)


def _kernel(name: str) -> Callable[..., Any] | None:
    if kernel := batch_norm.KERNELS.get(name):
        return lambda run, func, gpu, args, kwargs: run(func if gpu is None else kernel, gpu, args, kwargs)
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return _with_a_wider_result
    return _by_any_kernel if name == "scaled_dot_product_attention" else None


def _with_a_wider_result(run: Any, func: Any, gpu: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    if gpu is not None and "out_dtype" in kwargs:
        dtype = (kwargs := dict(kwargs)).pop("out_dtype")
        args = operations.with_tensors(args, lambda tensor: tensor.to(dtype))
    return run(func, gpu, args, kwargs)


def _by_any_kernel(run: Any, func: Any, gpu: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """The code may have held attention to kernels that only CUDA has."""
    backends = torch.backends.cuda
    if gpu is None or backends.math_sdp_enabled():
        return run(func, gpu, args, kwargs)
    is_half = next(operations.tensors_in((args, kwargs))).dtype in _HALVES or _is_autocast_enabled("cpu")
    if not is_half and not backends.mem_efficient_sdp_enabled():
        raise RuntimeError("No available kernel: flash and cuDNN attention take only float16 and bfloat16.")
    if attention.needs_no_values:  # an estimate has every kernel
        return run(func, gpu, args, kwargs)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return run(func, gpu, args, kwargs)


def _under_autocast(name: str) -> Callable[..., Any] | None:
    if name in _CONVOLUTIONS:
        return _summed_in_float32
    if name == "binary_cross_entropy":
        return _unsafe_to_autocast
    return _in_float32 if name in operations.AUTOCAST_TO_FLOAT32 else None


def _in_float32(run: Any, func: Any, gpu: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """The CPU's autocast leaves these in half precision, where they overflow."""
    if gpu is not None and _is_autocast_enabled("cpu") and kwargs.get("dtype") is None and kwargs.get("out") is None:
        args, kwargs = operations.with_tensors((args, kwargs), lambda t: t.float() if t.dtype in _HALVES else t)
    return run(func, gpu, args, kwargs)


def _summed_in_float32(run: Any, func: Any, gpu: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """As cuDNN does. Most CPUs have only a naive convolution for halves, which takes minutes for a ResNet's step."""
    dtypes = {tensor.dtype for tensor in operations.tensors_in((args, kwargs))}
    if _is_autocast_enabled("cpu") and dtypes <= {torch.float32, *_HALVES}:
        dtypes = {torch.get_autocast_dtype("cpu")}
    if gpu is None or len(dtypes) > 1 or (dtype := dtypes.pop()) not in _HALVES:
        return run(func, gpu, args, kwargs)
    with torch.autocast("cpu", torch.bfloat16, enabled=False):
        return run(func, gpu, *operations.with_tensors((args, kwargs), lambda t: t.to(dtype).float())).to(dtype)


def _unsafe_to_autocast(run: Any, func: Any, gpu: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    if gpu is not None and _is_autocast_enabled("cpu"):
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast on a GPU. Leave out "
            "the sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
        )
    return run(func, gpu, args, kwargs)
