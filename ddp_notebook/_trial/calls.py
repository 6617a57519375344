"""Checks what the user asked to run, and makes one `Call` of it."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ddp_notebook import _frameworks
from ddp_notebook._code import sources
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import a
from ddp_notebook._payload import assignments
from ddp_notebook._payload.targets import FILLED_IN, Call, Script, fill_in
from ddp_notebook._results.origin import Mention, Origin, parameters_of


def make(target: Any, args: Any, kwargs: Mapping[str, Any] | None) -> tuple[Call, Origin]:
    if not isinstance(args, (tuple, list)):
        raise WrongCall(f"args is a tuple of arguments, not {a(type(args).__name__)}. For one, write args=(value,).")
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise WrongCall(f"kwargs is a dict of arguments by name, not {a(type(kwargs).__name__)}.")
    kwargs = dict(kwargs or {})
    if isinstance(target, (str, os.PathLike)):
        if kwargs:
            raise WrongCall('A script takes no kwargs. Give its command line as args, as in args=["--epochs", "2"].')
        target, args = _script(os.fspath(target), [str(argument) for argument in args])
    elif isinstance(target, _frameworks.trainers()):
        raise WrongCall("Give the Trainer's method: trial(trainer.fit, args=(model, loader)), or trial(trainer.train).")
    elif not callable(target):
        raise WrongCall(
            f"Cannot run {a(type(target).__name__)}. Give the function itself, as in trial(train), a module with "
            "its batch, or a script's path."
        )
    assigned = () if isinstance(target, Script) else assignments.in_the_notebook()
    call = Call(target, tuple(args), kwargs, assignments=assigned)
    if not isinstance(target, (Script, torch.nn.Module)):
        _require_fit(call)
    elif isinstance(target, torch.nn.Module) and not (args or kwargs):
        _require_no_input(target)
    return call, _origin_of(call)


def _script(target: str, args: list[str]) -> tuple[Script, list[str]]:
    words = target.split()
    if words[:1] not in (["-m"], ["--module"]):
        return Script.read(Path(target).expanduser()), args
    if not (line := [*words[1:], *args]):
        raise WrongCall("Name the module to run, as in: -m package.train")
    return Script.find(line[0]), line[1:]


def _origin_of(call: Call) -> Origin:
    target, cell = call.target, sources.cell_number()
    if isinstance(target, Script):
        return Origin(
            Mention.of(None), script=target.path, module=target.module, argv=call.args, form="script", cell=cell
        )
    kwargs = {name: Mention.of(value) for name, value in call.kwargs.items()}
    return Origin(Mention.of(target), tuple(map(Mention.of, call.args)), kwargs, parameters_of(target), cell=cell)


def _require_fit(call: Call) -> None:
    target = call.target
    if inspect.iscoroutinefunction(target) or inspect.isgeneratorfunction(target):
        raise WrongCall(f"Calling {call.title} would not run its body. Give a plain function that awaits or loops.")
    try:
        signature = inspect.signature(target, follow_wrapped=False)
    except (TypeError, ValueError):  # some builtins have no signature
        return
    try:
        positional, named = fill_in(parameters_of(target), call.args, call.kwargs, dict.fromkeys(FILLED_IN, 0))
        signature.bind(*positional, **named)
    except TypeError as error:
        raise WrongCall(
            f"{call.title} cannot be called with these arguments: {error}. Parameters named rank, local_rank or "
            "world_size are filled in; give the rest in args or kwargs."
        ) from None


def _require_no_input(module: torch.nn.Module) -> None:
    """A framework's module has its own step, and need not be called."""
    if hasattr(module, "training_step") or not inspect.ismethod(module.forward):
        return
    try:
        inspect.signature(module.forward, follow_wrapped=False).bind()
    except TypeError:
        raise WrongCall(
            f"{type(module).__name__} needs a batch, as in model(batch) after a magic, or args=(batch,). Or give a "
            "function that builds the model and trains it."
        ) from None
