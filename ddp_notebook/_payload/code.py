"""What shipped code needs and cloudpickle 3.1 does not send."""

import contextlib
import dis
import importlib
import inspect
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ddp_notebook._code import sources


def add_globals_of_class_bodies(function: types.FunctionType, reduced: Any) -> None:
    """A class statement inside a function reads globals by an instruction that cloudpickle does not look for."""
    match reduced:
        case (_, _, (_, {"__globals__": dict(sent)}), *_):
            for body in nested(function.__code__):
                steps = [] if body.co_flags & inspect.CO_OPTIMIZED else list(dis.get_instructions(body))
                bound = set[str]()
                for step in steps:
                    name = step.argval
                    if step.opname == "STORE_NAME":
                        bound.add(name)
                    elif step.opname == "LOAD_NAME" and name not in bound and name in function.__globals__:
                        sent.setdefault(name, function.__globals__[name])


def leave_out_globals(function: types.FunctionType, reduced: Any, names: Collection[str]) -> None:
    match reduced:
        case (_, _, (_, {"__globals__": dict(sent)}), *_) if function.__module__ in sources.MAIN_MODULES:
            for name in names:
                sent.pop(name, None)


def globals_read_later(cell: types.CodeType) -> set[str]:
    """By the functions that it defines."""
    return {step.argval for body in nested(cell) for step in dis.get_instructions(body) if step.opname == "LOAD_GLOBAL"}


def submodules_named(packages: Collection[str], codes: Iterable[types.CodeType]) -> list[str]:
    """After `import PIL.Image`, code says `PIL.Image.open` and only `PIL` is sent."""
    if not packages:
        return []
    spellings = {frozenset(code.co_names) for code in codes}
    spelled = frozenset[str]().union(*spellings)
    found = []
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2] in spelled and type(module) is types.ModuleType and "__file__" in vars(module):
            ways = (name[len(package) + 1 :].split(".") for package in packages if name.startswith(f"{package}."))
            if any(names.issuperset(way) for way in ways for names in spellings):
                found.append(name)
    return found


def import_submodules(names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(ImportError):  # a name may match by chance; if not, the code will say what it lacks
            importlib.import_module(name)


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from nested(constant)
