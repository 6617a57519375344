"""Finds the names of parameters, and the lines that made them, in the user's code."""

from collections.abc import Iterable

import torch

from ddp_notebook._code import frames, sources, syntax
from ddp_notebook._findings import Location
from ddp_notebook._internals import interpreter

_MAX_LOCATIONS = 3


def of_parameters(module: torch.nn.Module, names: Iterable[str]) -> tuple[Location, ...]:
    """Where the innermost class of the user's assigns each parameter, or the layer that holds it."""
    found: dict[Location, None] = {}
    for name in names:
        steps = name.split(".")
        for depth in reversed(range(len(steps))):
            if location := _assignment(module.get_submodule(".".join(steps[:depth])), steps[depth]):
                found[location] = None
                break
        if len(found) == _MAX_LOCATIONS:
            break
    return tuple(found)


def names_in_scope() -> dict[int, str]:
    """By id, the parameters of modules that the user's running frames hold in variables."""
    names: dict[int, str] = {}
    for frame in frames.current_stack():
        if frames.is_users(frame.f_code.co_filename):
            for variable, value in interpreter.variables(frame).items():
                if issubclass(type(value), torch.nn.Module):
                    for name, parameter in value.named_parameters(prefix=variable):
                        names.setdefault(id(parameter), name)
    return names


def _assignment(owner: torch.nn.Module, attribute: str) -> Location | None:
    for kind in type(owner).__mro__:
        code = getattr(vars(kind).get("__init__"), "__code__", None)
        if code is None or not frames.is_users(code.co_filename):
            continue
        if line := syntax.assignment(code.co_filename, code.co_firstlineno, attribute):
            return sources.locate(code.co_filename, line, "__init__")
    return None
