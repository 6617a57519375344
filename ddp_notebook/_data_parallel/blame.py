"""Says why a tensor was not on its replica's GPU, by what holds it or made it."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._data_parallel import holders, lines
from ddp_notebook._data_parallel.holders import Reference
from ddp_notebook._data_parallel.strays import Stray
from ddp_notebook._findings import Finding, Location, a
from ddp_notebook._internals import names, torch_cuda
from ddp_notebook._internals import torch_data_parallel as private
from ddp_notebook._pretend_gpus import operations
from ddp_notebook._pretend_gpus.operations import describe

_MIXED = "Expected all tensors to be on the same device"
_ERROR = f'"{_MIXED}"'
_COMPILE_LATER = "Compile after wrapping, as in torch.compile(nn.DataParallel(model)), or use DDP."


class Blame:
    """It reads the stack, so it must be asked while the operation that failed is running."""

    def __init__(self, model: nn.Module, arguments: Mapping[str, Any]) -> None:
        self.model, self.arguments = model, arguments

    @functools.cached_property
    def _held(self) -> dict[int, list[Reference]]:
        return _by_memory(holders.attributes(self.model))

    @functools.cached_property
    def _registered(self) -> dict[int, str]:
        return {id(torch_cuda.memory_of(tensor)): path for path, tensor in holders.registered(self.model)}

    def reference(self, tensor: torch.Tensor) -> Reference | None:
        """Among the attributes that lead to `tensor`, the one that the running code went through."""
        codes = [frame.f_code for frame in lines.inside_replica()]
        named = {name for code in codes for name in code.co_names}

        def likelihood(reference: Reference) -> tuple[bool, bool, int]:
            running = getattr(_function_of(reference.through), "__code__", None) in codes
            return running, reference.attribute.rpartition(".")[2] in named, -len(reference.path)

        return max(self._held.get(id(torch_cuda.memory_of(tensor)), []), key=likelihood, default=None)

    def clash(self, origin: Stray, met: torch.Tensor, stale: Mapping[str, str]) -> Finding:
        """`stale` maps aliases that the move left behind to their parameters."""
        memory, used, where = id(torch_cuda.memory_of(origin.tensor)), lines.here(), describe(origin.place)
        if origin.made_by:
            return _made(origin, met, used)
        if passed := _by_memory(self.arguments.items()).get(memory):
            return _inside_argument(passed[0], self.arguments[passed[0].attribute], where, used)
        original, reference = self._registered.get(memory), self.reference(origin.tensor)
        if reference and reference.path in stale:
            return _error(
                "data-alias",
                f"{reference.path} is an alias of {stale[reference.path]}.data, and the move to the GPU left it "
                f"on {where}.\n"
                "A move gives a parameter new memory. The alias keeps the old values, which training never updates.",
                f"Keep no alias: read {_own(stale[reference.path])}.detach() where you need it, or make it a property.",
                reference.path,
                used,
            )
        if reference and reference.through is not None and not isinstance(reference.through, nn.Module):
            return _bound(reference, original, where, used)
        if reference and original:
            return _error(
                "bound-to-original",
                f"{reference.attribute} refers to the original model, so every replica uses {original} on {where}.\n"
                "Replicas get their own copies only through registered attributes; this one is handed over as it is.",
                "Reach the layer or parameter through its registered attribute, or hold it in an nn.ModuleList, "
                "nn.ModuleDict or nn.ParameterList.",
                reference.attribute,
                used,
            )
        if reference:
            return _not_replicated(reference, where, used)
        return _outside(origin, met, original, used)


def needs_cpu(operation: str) -> Finding:
    used = lines.here()
    if operation == names.PACK_SEQUENCES.attribute:
        error = "'lengths' argument should be a 1D CPU int64 tensor"
        message = (
            "pack_padded_sequence needs its lengths on the CPU, and DataParallel moves every tensor argument to a "
            "GPU.\n"
            f'It fails with "{error}".'
        )
        return _error("wrong-device", message, "Pass lengths.cpu().", "", used, error=error)
    error = "can't convert cuda tensor to numpy"
    message = f'A replica turns a GPU tensor into a NumPy array.\nIt fails with "{error}".'
    return _error(
        "wrong-device", message, "Call .detach().cpu() first, or stay with torch's operations.", "", used, error=error
    )


def compiled(path: str) -> Finding:
    message = (
        f"{path} comes from torch.compile, and its forward is tied to the original module.\n"
        "DataParallel cannot replicate it: the replicas fail with a missing weight or a device mismatch."
    )
    return _error("bound-to-original", message, _COMPILE_LATER, path)


def moved_in_forward(reference: Reference) -> Finding:
    return _error(
        "not-replicated",
        f"{reference.attribute} is not replicated, and each replica moves it to its own GPU.\n"
        "Replicas run at the same time and share this one object, so they take it away from each other.",
        "Register it as a submodule (nn.ModuleList or nn.ModuleDict for several), and drop the move.",
        reference.attribute,
        lines.here(),
    )


def _made(origin: Stray, met: torch.Tensor, used: Location | None) -> Finding:
    where, name = describe(origin.place), _local_name(origin.tensor) or _local_name(met) or "A tensor"
    if origin.made_by in operations.MOVES - {"tensor", "as_tensor", "asarray"} or origin.place is not None:
        verb, why = "sent to", "Each replica has a GPU of its own, so no fixed or stored device suits them all"
    else:
        verb, why = "made on", "A new tensor is on the CPU unless it is given the replica's device"
    return _error(
        "wrong-device",
        f"{name} is {verb} {where}, and then meets tensors on the replica's GPU.\n{why}: {_ERROR}.",
        "Take the device from an input, as in device=x.device or .to(x.device), or use x.new_zeros(...).",
        "",
        origin.location,
        used,
    )


def _inside_argument(reference: Reference, argument: Any, where: str, used: Location | None) -> Finding:
    return _error(
        "not-split",
        f"The argument {reference.attribute} ({type(argument).__name__}) is not split, so {reference.path} stays "
        f"whole on {where}.\nDataParallel looks for tensors only inside tuples, lists and dicts: {_ERROR}.",
        "Pass the tensors themselves, or in a dict or NamedTuple.",
        reference.attribute,
        used,
    )


def _bound(reference: Reference, original: str | None, where: str, used: Location | None) -> Finding:
    function, is_hook = _function_of(reference.through), reference.attribute.endswith("_hooks")
    name = getattr(function, "__name__", type(reference.through).__name__)
    what = (
        "bound method"
        if inspect.ismethod(reference.through)
        else "closure"
        if inspect.isfunction(function)
        else "callable"
    )
    path = reference.attribute.rpartition(".")[0] if is_hook else reference.path
    subject = f"The hook {name} on {path}" if is_hook else f"{path} ({name})"
    defined = lines.defined_at(function)
    if original is None:
        return _error(
            "not-replicated",
            f"{subject} is {a(what)} that holds a tensor of its own, which stays on {where}.\n"
            f"DataParallel copies only parameters, buffers and submodules: {_ERROR}.",
            "Register the tensor as a buffer or the layer as a submodule, and reach it through self.",
            path,
            used or defined,
        )
    if private.is_compiled(reference.through):
        fix = _COMPILE_LATER
    elif is_hook:
        fix = "Reach layers through the hook's `module` argument, or move this code into forward."
    else:
        fix = (
            "Look it up on each call instead of storing it: make it a method, or keep its name and use getattr(self, "
            "name)."
        )
    return _error(
        "bound-to-original",
        f"{subject} is {a(what)} tied to the original module, so every replica runs it with the weights on {where}.\n"
        f"Replicas get this attribute as it is, and it still leads to the original's {original}: {_ERROR}.",
        fix,
        path,
        used or defined,
    )


def _not_replicated(reference: Reference, where: str, used: Location | None) -> Finding:
    name = reference.attribute.rpartition(".")[2]
    if reference.through is not None:
        what = f"holds layers ({type(reference.through).__name__}) that are not registered as submodules"
        fix = f"Make self.{name} an nn.ModuleList or nn.ModuleDict, so that the optimizer sees them too."
    elif isinstance(reference.tensor, nn.Parameter):
        what = "holds parameters that are not registered"
        fix = f"Make self.{name} an nn.ParameterList or nn.ParameterDict."
    else:
        what = (
            "is a plain tensor" if reference.path == reference.attribute else f"holds a plain tensor, {reference.path}"
        )
        what += ", neither a parameter nor a buffer"
        fix = (
            f'Register it with self.register_buffer("{name}", tensor, persistent=False), '
            "or as an nn.Parameter if it is trained."
        )
    return _error(
        "not-replicated",
        f"{reference.attribute} {what}.\nDataParallel does not copy that to the replicas, so it stays on {where}: "
        f"{_ERROR}.",
        fix,
        reference.attribute,
        used,
    )


def _outside(origin: Stray, met: torch.Tensor, original: str | None, used: Location | None) -> Finding:
    where, memory = describe(origin.place), id(torch_cuda.memory_of(origin.tensor))
    for frame in filter(frames.runs_users_code, lines.inside_replica()):
        code = frame.f_code
        free = [(name, frame.f_locals.get(name)) for name in code.co_freevars]
        for reference in _by_memory([*free, *((name, frame.f_globals.get(name)) for name in code.co_names)]).get(
            memory, []
        ):
            return _error(
                "bound-to-original" if original else "not-replicated",
                f"{reference.attribute} is a variable from outside the model, so every replica uses it on {where}.\n"
                f"DataParallel copies only what the module has registered: {_ERROR}.",
                "Reach it through self, as a submodule or a registered buffer.",
                reference.attribute,
                used,
            )
    if origin.place is not None:
        return _error(
            "bound-to-original" if original else "not-replicated",
            f"A replica uses {original or 'a tensor that another replica made'}, on {where}.\n"
            f"Something that all replicas share, such as a cache or a stored reference, leads to it: {_ERROR}.",
            "Reach it through self as a registered attribute, or key the cache by device.",
            original or "",
            used,
        )
    return _made(origin, met, used)


def _error(kind: str, message: str, fix: str, path: str, *locations: Location | None, error: str = _MIXED) -> Finding:
    paths = (path,) if path else ()
    return Finding(
        kind,
        "error",
        message + lines.quoted(*locations),
        fix,
        paths,
        locations=lines.present(*locations),
        errors=(error,),
    )


def _by_memory(values: Iterable[tuple[str, Any]]) -> dict[int, list[Reference]]:
    held: dict[int, list[Reference]] = {}
    for path, value in values:
        for reference in holders.references(path, value):
            held.setdefault(id(torch_cuda.memory_of(reference.tensor)), []).append(reference)
    return held


def _function_of(through: Any) -> Any:
    while isinstance(through, functools.partial):
        through = through.func
    return getattr(through, "__func__", through)


def _local_name(tensor: torch.Tensor) -> str:
    users = filter(frames.runs_users_code, lines.inside_replica())
    return next((name for frame in users for name, value in frame.f_locals.items() if value is tensor), "")


def _own(path: str) -> str:
    return "self" + path.removeprefix("model")
