"""Finds the names of parameters, and the lines that made them, in the user's code."""

import re
from collections.abc import Iterable

import torch

from ddp_notebook._code import frames, sources, syntax
from ddp_notebook._findings import Location
from ddp_notebook._internals import interpreter, torch_modules

_MAX_LOCATIONS = 3
_WRAPPERS = re.compile(r"^module(\.|$)|(_orig_mod|_\w+_wrapped_module|_forward_module)(\.|$)")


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


def roots() -> list[torch.nn.Module]:
    """The living modules that are part of no other."""
    modules = [module for module in interpreter.instances(torch.nn.Module) if torch_modules.is_built(module)]
    parts = {id(child) for module in modules for child in torch_modules.children(module)}
    return [module for module in modules if id(module) not in parts]


def bare(path: str) -> str:
    """A path in a model, without the steps that wrappers add."""
    return _WRAPPERS.sub("", path)


def names_in_scope() -> dict[int, str]:
    """By id, the parameters that modules hold, and lone numbers. Variables of the user's running frames name them."""
    names: dict[int, str] = {}
    for frame in frames.current_stack():
        if frames.is_users(frame.f_code.co_filename):
            for variable, value in interpreter.variables(frame).items():
                if issubclass(type(value), torch.nn.Module) and torch_modules.is_built(value):
                    for name, parameter in value.named_parameters(prefix=variable):
                        names.setdefault(id(parameter), name)
                elif type(value) is torch.nn.Parameter and value.numel() == 1:
                    names.setdefault(id(value), variable)
    for root in roots():
        for name, parameter in root.named_parameters():
            names.setdefault(id(parameter), f"{type(root).__name__}.{bare(name)}")
    return names


def _assignment(owner: torch.nn.Module, attribute: str) -> Location | None:
    for kind in type(owner).__mro__:
        code = getattr(vars(kind).get("__init__"), "__code__", None)
        if code is None or not frames.is_users(code.co_filename):
            continue
        if line := syntax.assignment(code.co_filename, code.co_firstlineno, attribute):
            return sources.locate(code.co_filename, line, "__init__")
    return None
