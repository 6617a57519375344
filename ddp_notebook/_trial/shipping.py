"""Checks a trial's target, packs it, and says by path what stands in the way when it cannot be shipped."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ddp_notebook import _check, _frameworks
from ddp_notebook._code import sources
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import Finding
from ddp_notebook._payload import apart, lending, outbound
from ddp_notebook._payload.targets import FILLED_IN, Call, Cell, Script, fill_in
from ddp_notebook._results.origin import Mention, Origin, parameters_of

_SECONDS_FOR_CHECK = 60


def make_call(target: Any, args: Any, kwargs: Mapping[str, Any] | None) -> Call:
    if not isinstance(args, (tuple, list)):
        raise WrongCall(f"args is a tuple of arguments, not a {type(args).__name__}. For one, write args=(value,).")
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise WrongCall(f"kwargs is a dict of arguments by name, not a {type(kwargs).__name__}.")
    kwargs = dict(kwargs or {})
    if isinstance(target, (str, os.PathLike)):
        if kwargs:
            raise WrongCall('A script takes no kwargs. Give its command line as args, as in args=["--epochs", "2"].')
        target, args = _script(os.fspath(target), [str(argument) for argument in args])
    elif isinstance(target, _frameworks.trainers()):
        raise WrongCall("Give the Trainer's method: trial(trainer.fit, args=(model, loader)), or trial(trainer.train).")
    elif not callable(target):
        raise WrongCall(
            f"A {type(target).__name__} cannot be run. Give the function itself, as in trial(train), a module with "
            "its batch, or a script's path."
        )
    elif not isinstance(target, torch.nn.Module):
        _require_fit(target, tuple(args), kwargs)
    return Call(target, tuple(args), kwargs, torch.get_default_dtype())


def _script(target: str, args: list[str]) -> tuple[Script, list[str]]:
    words = target.split()
    if words[:1] not in (["-m"], ["--module"]):
        return Script.read(Path(target).expanduser()), args
    if not (line := [*words[1:], *args]):
        raise WrongCall("Name the module to run, as in: -m package.train")
    return Script.find(line[0]), line[1:]


def origin_of(call: Call) -> Origin:
    target, cell = call.target, sources.cell_number()
    if isinstance(target, Script):
        return Origin(
            Mention.of(None), script=target.path, module=target.module, argv=call.args, form="script", cell=cell
        )
    kwargs = {name: Mention.of(value) for name, value in call.kwargs.items()}
    return Origin(Mention.of(target), tuple(map(Mention.of, call.args)), kwargs, parameters_of(target), cell=cell)


def title(target: Any) -> str:
    while isinstance(target, functools.partial):
        target = target.func
    if isinstance(target, (Script, Cell)):
        return (target.module or os.path.basename(target.path)) if isinstance(target, Script) else "the cell"
    if inspect.ismethod(target):
        return f"{type(target.__self__).__name__}.{target.__name__}"
    return target.__name__ if inspect.isroutine(target) or inspect.isclass(target) else type(target).__name__


def pack(
    call: Call,
    file: BinaryIO,
    before_hooks: Callable[[], object],
    *,
    distributed: bool,
    terms: lending.Terms | None = None,
) -> outbound.Packed | list[Finding]:
    def attempt(content: object, left_out: Collection[str] = ()) -> outbound.Packed | Finding | Exception:
        try:
            packed = outbound.pack(content, file, left_out, before_hooks, distributed=distributed, terms=terms)
        except Exception as error:  # the user's reducers ran
            return error.with_traceback(None)
        return _built_here(packed.contents.launchers[0]) if packed.contents.launchers else packed

    packed = attempt(call)
    if not isinstance(packed, outbound.Packed) and isinstance(cell := call.target, Cell):
        # What the cell sets itself is only sent in case a function reads it sooner.
        older = {name: value for name, value in cell.neighbour.__globals__.items() if name in cell.own}
        if stale := [name for name, value in older.items() if not isinstance(attempt(value, older), outbound.Packed)]:
            kept = {name: value for name, value in cell.variables.items() if name not in stale}
            call = dataclasses.replace(call, target=dataclasses.replace(cell, variables=kept))
            packed = attempt(call, stale)
    if isinstance(packed, Exception):
        return explain(call) or [_unexplained(packed)]
    return [packed] if isinstance(packed, Finding) else packed


def _built_here(launcher: str) -> Finding:
    message = (
        f"The {launcher} that the target uses was built in the notebook.\nIt has settled on one process, so each "
        "rank would train alone, and say nothing."
    )
    fix = f"Move the line that builds the {launcher} into the function that the ranks run."
    return Finding("unshippable", "error", message, fix)


def explain(call: Call, missing_module: str = "") -> list[Finding]:
    """The check's findings for each part of the call. Ranks get our sys.path, so they can import more than it knows."""
    findings: dict[object, Finding] = {}
    for name, part in parts(call):
        for finding in _check.check_shipment(part, name=name, timeout=_SECONDS_FOR_CHECK).findings:
            framework = _frameworks.of_trainer(type(part))
            if framework and any(map(framework.is_left_behind, finding.paths)):
                continue
            is_missing = missing_module and f"{finding.missing_module}.".startswith(f"{missing_module}.")
            if finding.severity == "error" and (finding.kind != "not-importable" or is_missing):
                findings[finding.paths] = dataclasses.replace(finding, transports=())
    return list(findings.values())


def parts(call: Call) -> Iterator[tuple[str, object]]:
    """What is shipped, under the names that the paths of its culprits start with."""
    target = call.target
    if isinstance(target, torch.nn.Module):
        yield "model", target
    elif isinstance(target, Cell):
        yield from target.variables.items()
    elif inspect.ismethod(target):
        is_trainer = isinstance(target.__self__, _frameworks.process_bound_types())
        yield ("trainer", target.__self__) if is_trainer else ("target", target)
    else:
        is_named = inspect.isfunction(target) and target.__name__.isidentifier()
        yield target.__name__ if is_named else "target", target
    yield from (("args", call.args), ("kwargs", call.kwargs))


def _unexplained(error: Exception) -> Finding:
    said = str(error) if isinstance(error, apart.Failed) else f"{type(error).__name__}: {error}"
    return Finding(
        "unshippable",
        "error",
        f"The target cannot be sent to the ranks: {said}",
        "Build what cannot be pickled inside the function, so that each rank makes its own.",
    )


def _require_fit(target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    if inspect.iscoroutinefunction(target) or inspect.isgeneratorfunction(target):
        raise WrongCall(f"Calling {title(target)} would not run its body. Give a plain function that awaits or loops.")
    try:
        signature = inspect.signature(target, follow_wrapped=False)
    except (TypeError, ValueError):  # some builtins have no signature
        return
    try:
        positional, named = fill_in(parameters_of(target), args, kwargs, dict.fromkeys(FILLED_IN, 0))
        signature.bind(*positional, **named)
    except TypeError as error:
        raise WrongCall(
            f"{title(target)} cannot be called with these arguments: {error}. Parameters named rank, local_rank or "
            "world_size are filled in; give the rest in args or kwargs."
        ) from None
