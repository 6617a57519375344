"""Takes the mode to where it would not be: other threads, backward passes, hooks, TorchScript and compiled code."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from ddp_notebook._internals import names, patching, torch_cuda
from ddp_notebook._pretend_gpus import gaps, marks
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.stand_ins import nothing, wrap

_RAN_EAGERLY = "Code under torch.compile ran eagerly, since a compiler cannot target a pretend GPU."


def install(mode: Pretence) -> None:
    def thread(original: Callable[..., None], *args: object) -> None:
        mode.devices.begin_thread()
        with mode:
            original(*args)

    def backward(original: Callable[..., object], outputs: tuple[object, ...], *args: Any, **kwargs: Any) -> object:
        with mode.in_backward_of(outputs):
            return original(outputs, *args, **kwargs)

    def hooking(original: Any, hooks: Any, pack_hook: Callable[[torch.Tensor], Any], unpack_hook: Any) -> None:
        def pack(tensor: torch.Tensor) -> Any:
            """It is called from inside an operation, perhaps with a result that has no mark yet."""
            if mode.is_believed:
                return pack_hook(tensor)
            if (gpu := gaps.gpu_of_this_operation()) is not None:
                marks.pass_on(tensor, marks.OnGpu(gpu))
            with mode:
                return pack_hook(tensor)

        # Checkpointing is done with these hooks, and needs no GPU. It would only be slower.
        is_checkpointing = type(hooks).__module__ == "torch.utils.checkpoint"
        original(hooks, pack_hook if is_checkpointing else pack, unpack_hook)

    def compiling(original: Callable[..., Any], model: object = None, **options: object) -> object:
        """Libraries compile functions when they are imported, and may never call them."""
        compiled = original(model, **options)

        def noting(*args: object, **kwargs: object) -> object:
            mode.note(_RAN_EAGERLY)
            return compiled(*args, **kwargs)

        if isinstance(compiled, torch.nn.Module):
            mode.note(_RAN_EAGERLY)
        return functools.wraps(compiled)(noting) if model is not None and inspect.isfunction(compiled) else compiled

    wrap(names.THREAD_BODY, thread)
    wrap(names.RUN_BACKWARD, backward)
    wrap((torch.autograd.graph.saved_tensors_hooks, "__init__"), hooking)
    patching.replace(names.CHECKPOINT_CHECKS, {"default": _form, "none": nothing})
    for script in (names.SCRIPT_FUNCTION, names.SCRIPT_METHOD):
        if script.is_there:
            patching.replace(script, _as_an_operation(script.value))
    torch.compiler.set_stance("force_eager")
    wrap((torch, "compile"), compiling)
    torch_cuda.enter(mode)


def _form(tensor: torch.Tensor) -> dict[str, object]:
    """What checkpointing compares, less the device, which it reads once from inside an operation."""
    return {"shape": tensor.shape, "dtype": tensor.dtype}


def _as_an_operation(run: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(*args: Any, **kwargs: Any) -> Any:
        if has_torch_function(args):
            return handle_torch_function(__call__, (), *args, **kwargs)
        return run(*args, **kwargs)

    return __call__
