"""The private parts of torch that a DataParallel trial replaces or reads."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import nn

_PRIMITIVES = (
    ("torch.nn.parallel.scatter_gather", "Scatter"),
    ("torch.nn.parallel.scatter_gather", "Gather"),
    ("torch.nn.parallel.replicate", "_broadcast_coalesced_reshape"),
)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = ("_former_parameters", "_is_replica", "_flat_weights", "_flat_weight_refs", "_flat_weights_names")


def missing() -> str:
    """The first name that a rehearsal needs and this torch lacks; empty when it has them all."""
    absent = (f"{module}.{name}" for module, name in _PRIMITIVES if not hasattr(importlib.import_module(module), name))
    return next(absent, "")


@contextlib.contextmanager
def copy_primitives(
    scatter: Callable[[Sequence[int], Any, int, torch.Tensor], Any],
    gather: Callable[..., torch.Tensor],
    broadcast: Callable[[Sequence[torch.Tensor], Sequence[int], bool], list[list[torch.Tensor]]],
) -> Iterator[None]:
    """Replace the only three steps of DataParallel that need GPUs. The rest of it stays torch's own."""
    replacements = (SimpleNamespace(apply=scatter), SimpleNamespace(apply=gather), broadcast)
    with contextlib.ExitStack() as stack:
        for (module, name), replacement in zip(_PRIMITIVES, replacements, strict=True):
            stack.enter_context(mock.patch.object(importlib.import_module(module), name, replacement))
        yield


def backward_inside(mode: contextlib.AbstractContextManager[Any]) -> contextlib.AbstractContextManager[Any]:
    """Keep a function mode on during backward passes, where checkpoints and custom functions run Python code."""
    engine = getattr(torch.autograd, "_engine_run_backward", None)
    if engine is None:
        return contextlib.nullcontext()

    def run(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return engine(*args, **kwargs)

    return mock.patch.object(torch.autograd, "_engine_run_backward", run)


def memory_of(tensor: torch.Tensor) -> Any:
    """The object that all views of this tensor's data share, or the tensor itself where there is none."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        functorch = getattr(torch._C, "_functorch", None)
        if functorch is not None and functorch.is_functorch_wrapped_tensor(tensor):
            return memory_of(functorch.get_unwrapped(tensor))
        return tensor


def is_replica(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_replica"))


def is_compiled(value: object) -> bool:
    """Whether `torch.compile` returned this module or function."""
    return "_orig_mod" in getattr(value, "_modules", ()) or "_torchdynamo_orig_callable" in getattr(
        value, "__dict__", ()
    )


def replica_parameters(replica: nn.Module, recurse: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """What `named_parameters` would yield if a replica's copies were parameters."""
    for prefix, module in replica.named_modules() if recurse else [("", replica)]:
        for name, copy in vars(module).get("_former_parameters", {}).items():
            yield f"{prefix}.{name}".lstrip("."), copy


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """What DataParallel hands to every replica as it is, hooks included."""
    return {name: value for name, value in vars(module).items() if name not in _REGISTRIES + _BOOKKEEPING}


def tell_replica_its_device(replica: nn.Module, device: torch.device) -> None:
    """Lightning's own DP strategy, which 2.0 removed, kept `self.device` right on replicas in this way."""
    for module in replica.modules():
        if "_device" in vars(module) and hasattr(module, "training_step"):
            vars(module)["_device"] = device
