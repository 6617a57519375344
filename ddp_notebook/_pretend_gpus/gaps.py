"""Tells an error that comes from a gap in the pretence from one that real GPUs would raise too.

It asks where the error was raised and on what, and never what it says.
"""

import dis
import importlib.machinery
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import psutil
import torch

from ddp_notebook._code import frames
from ddp_notebook._internals import lookup, names, torch_cuda
from ddp_notebook._pretend_gpus import marks, operations

# These talk to the driver or compile for it, past torch.
_CUDA_SOFTWARE = (
    *("triton", "pynvml", "cuda", "cupy", "pycuda", "numba.cuda", "nvidia", "transformer_engine", "kernels"),
    *("flash_attn", "flash_attn_interface", "xformers", "apex", "bitsandbytes", "liger_kernel", "vllm"),
    *("deepspeed.ops.op_builder", "torch.utils.cpp_extension"),
)
_CUDA_FILES = ("nvidia-smi", "nvcc", "libcuda", "libnv", "libnccl", "libcublas")
_TORCHS_CUDA = ("torch.cuda", "torch.accelerator", "torch.backends.cuda", "torch.backends.cudnn")


class NeedsRealCuda(RuntimeError):
    pass


def is_a_gap(error: BaseException) -> bool:
    return any(_is_a_gap(each) for each in with_causes(error))


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_in(module: str | None, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_in_torchs_cuda(error: BaseException, frame: FrameType) -> bool:
    """A wrong argument is the caller's fault with any hardware."""
    is_a_dummy = (module_of(frame), frame.f_code.co_name) == ("torch._utils", "err_fn")  # of a build without CUDA
    return is_a_dummy or (is_in(module_of(frame), _TORCHS_CUDA) and not isinstance(error, (TypeError, ValueError)))


def is_from_cuda_software(error: BaseException) -> bool:
    modules = [module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    missing = error.name if isinstance(error, ImportError) else None
    return any(is_in(module, _CUDA_SOFTWARE) for module in (*modules, missing))


def _is_a_gap(error: BaseException) -> bool:
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, (NeedsRealCuda, lookup.MissingName)):
        return True
    if not stack:
        return False
    if is_from_cuda_software(error) or is_in_torchs_cuda(error, stack[-1]):
        return True
    if isinstance(error, ImportError):
        return _is_native_name(error.name, getattr(error, "name_from", None))
    if isinstance(error, AttributeError):
        owner = error.obj.__name__ if isinstance(error.obj, ModuleType) else type(error.obj).__module__
        return is_in(owner, _CUDA_SOFTWARE) or _is_native_name(owner, error.name)
    if isinstance(error, OSError):
        file = stack[-1].f_locals.get("name") if module_of(stack[-1]) == "ctypes" else error.filename
        return os.path.basename(str(file)).startswith(_CUDA_FILES)
    if not isinstance(error, RuntimeError) or is_raised_by_python(error):
        return False
    if call := next((frame.f_locals for frame in stack[::-1] if frame.f_code is run_operation.__code__), None):
        return call["gpu"] is not None and _fails_for_being_on_the_cpu(call["func"], call["args"], call["kwargs"])
    if module_of(stack[-1]) == "torch.storage":  # only tensors are pretended, and no bare memory
        return True
    in_backward = stack[-1].f_code.co_name == names.RUN_BACKWARD.attribute
    return isinstance(error, NotImplementedError) if in_backward else _gave_an_extension_a_gpu_tensor(stack[-1])


def run_operation(func: Any, gpu: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """Every operation is run from this frame, so a traceback shows what failed, and on what."""
    return func(*args, **kwargs)


def gpu_of_this_operation() -> int | None:
    running = (frame for frame in frames.outward(sys._getframe()) if frame.f_code is run_operation.__code__)
    return next((frame.f_locals["gpu"] for frame in running), None)


def is_raised_by_python(error: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _is_native_name(module: str | None, name: str | None) -> bool:
    """One that a build with CUDA and NCCL has, and that this build or our stand-in lacks."""
    owners = ("torch._C", "torch.distributed", str(__package__))
    return is_in(module, owners) and name is not None and torch_cuda.is_declared(name)


def _fails_for_being_on_the_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Runs the operation again, down to the operator that fails. The CPU may lack its kernel, a kernel for so short a
    number, or the memory."""
    failed = []

    class FailingOperator(names.DISPATCH_MODE.value):  # type: ignore[misc,name-defined]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if any(kind is not torch.Tensor for kind in types):  # a DTensor comes back with its shard
                return NotImplemented
            failed.append((operator, args, kwargs or {}))
            result = operator(*args, **kwargs or {})
            failed.pop()
            return result

    with torch_cuda.without_modes():
        with FailingOperator():
            _attempt(func, args, kwargs)
        if not failed:
            return False
        operator, args, kwargs = failed[0]
        if not torch_cuda.has_cpu_kernel(operator):
            return True
        shapes = _attempt(operator, args, kwargs | {"device": "meta"} if "device" in kwargs else kwargs, _on_meta)
        if sum(t.numel() * t.element_size() for t in operations.tensors_in(shapes)) > psutil.virtual_memory().available:
            return True
        is_unwritten = isinstance(_attempt(operator, args, kwargs), NotImplementedError)
        return is_unwritten and not isinstance(_attempt(operator, args, kwargs, _widened), Exception)


def _attempt(func: Any, args: Any, kwargs: Any, change: Callable[[torch.Tensor], torch.Tensor] = lambda t: t) -> Any:
    try:
        args, kwargs = operations.with_tensors((args, kwargs), change)
        return func(*args, **kwargs)
    except Exception as error:  # it has failed once already
        return error


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("meta")


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _gave_an_extension_a_gpu_tensor(frame: FrameType) -> bool:
    """Compiled code sees where a tensor really is."""
    named = [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in frame.f_code.co_names)]
    on_gpu = any(marks.gpu_of(tensor) is not None for tensor in named if isinstance(tensor, torch.Tensor))
    return on_gpu and any(map(_is_an_extension_of_torch, named))


def _is_an_extension_of_torch(value: object) -> bool:
    module = sys.modules.get(str(value.__module__)) if isinstance(value, type(len)) else value
    file = str(getattr(module, "__file__", "")) if isinstance(module, ModuleType) else ""
    if not file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)) or file.startswith(torch.__path__[0] + os.sep):
        return False
    with open(file, "rb") as library:
        return b"libtorch" in library.read(2**22)  # among the libraries that it links, near its start
