"""Where a function or class was defined, and whose code it is."""

import dis
import functools
import itertools
import linecache
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from ddp_notebook._check.objects import anatomy
from ddp_notebook._code import sources
from ddp_notebook._findings import Location

HOOKS = ("__getstate__", "__reduce_ex__", "__reduce__", "__getnewargs_ex__", "__getnewargs__", "__deepcopy__")


def is_definition(obj: object) -> bool:
    return anatomy.is_a(obj, (type, types.FunctionType))


def name_of(definition: Any) -> str:
    """The name in its `def` or `class` line, whatever `functools.wraps` has made of it."""
    if type(definition) is types.FunctionType:
        return definition.__code__.co_name
    return str(vars(type)["__name__"].__get__(definition if anatomy.is_a(definition, type) else type(definition)))


def package_of(kind: type) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def is_standard(kind: type) -> bool:
    return package_of(kind) in sys.stdlib_module_names and not is_users(kind)


def is_users(definition: Any) -> bool:
    if type(definition) is types.FunctionType:
        return sources.is_users(definition.__code__.co_filename)
    return _is_users_class(definition)


def is_users_object(obj: Any) -> bool:
    """Whether the user wrote `obj`, the function that it wraps, or its class."""
    obj = obj if is_definition(obj) else anatomy.namespace(obj).get("__wrapped__", obj)
    return is_users(obj if is_definition(obj) else type(obj))


@functools.cache
def _is_users_class(kind: type) -> bool:
    package = package_of(kind)
    if package == "__main__":
        return True
    if package in sys.builtin_module_names:
        return False
    for name in (str(kind.__module__), package):
        if file := anatomy.namespace(sys.modules.get(name)).get("__file__"):
            return sources.is_users(file)
    return any(is_users(method) for method in methods(kind))


def users_method(kind: type, *names: str) -> types.FunctionType | None:
    """The first of these methods that `kind` has from the user's own code."""
    found = (anatomy.lookup(kind, name) for name in names)
    functions = (each.__func__ if type(each) is staticmethod else each for each in found)
    return next((method for method in functions if type(method) is types.FunctionType and is_users(method)), None)


def has_users_hook(obj: object) -> bool:
    kind: type = type(obj)
    return _has_users_hook(kind)


@functools.cache
def _has_users_hook(kind: type) -> bool:
    return users_method(kind, *HOOKS) is not None


@functools.cache
def has_users_loader(kind: type) -> bool:
    """Whether rebuilding an instance runs a method of the user's."""
    filling = ("__setitem__",) if issubclass(kind, dict) else ("extend",) if issubclass(kind, list) else ()
    return users_method(kind, "__setstate__", "__new__", *filling) is not None


def methods(kind: type) -> Iterator[types.FunctionType]:
    for value in list(vars(kind).values()):
        if type(value) is functools.partialmethod:
            value = value.func
        for function in (value.fget, value.fset) if type(value) is property else (value,):
            while type(function) is types.FunctionType:
                yield function
                function = vars(function).get("__wrapped__")


def assigner(kind: type, attribute: str) -> type | None:
    """The class among `kind` and its bases whose own methods assign `attribute`."""
    return next((base for base in kind.__mro__ if attribute in _assigned(base)), None)


@functools.cache
def _assigned(kind: type) -> frozenset[str]:
    instructions = (step for method in methods(kind) for step in dis.get_instructions(method))
    return frozenset(step.argval for step in instructions if step.opname == "STORE_ATTR")


def _after_construction(kind: type) -> Iterator[types.FunctionType]:
    found = (method for base in kind.__mro__ for method in methods(base))
    return (method for method in found if method.__name__ not in ("__init__", "__post_init__", "__del__"))


@functools.cache
def is_reassigned(kind: type, attribute: str) -> bool:
    instructions = (step for method in _after_construction(kind) for step in dis.get_instructions(method))
    return any(step.opname == "STORE_ATTR" and step.argval == attribute for step in instructions)


@functools.cache
def reader(kind: type, attribute: str) -> str:
    """The name of a method that uses `attribute` without asking whether it is there."""
    for method in _after_construction(kind):
        steps = [step for step in dis.get_instructions(method) if step.opname != "TO_BOOL"]
        pairs = itertools.pairwise(steps)
        uses = [after for step, after in pairs if step.opname.startswith("LOAD_") and step.argval == attribute]
        if uses and not any(
            "JUMP" in use.opname or (use.opname == "LOAD_CONST" and use.argval is None) for use in uses
        ):
            return f"{name_of(kind)}.{method.__name__}"
    return ""


def takes_argument(kind: type, attribute: str) -> bool:
    """Whether a constructor of `kind` has a parameter named like `attribute`."""
    for base in kind.__mro__:
        for method in methods(base):
            code = method.__code__
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            if code.co_name == "__init__" and attribute.strip("_s") in (name.strip("_s") for name in parameters):
                return True
    return False


def locate(definition: Any, *, superseded: bool = False) -> Location | None:
    """With `superseded`, a class whose name has since been defined again."""
    if type(definition) is types.FunctionType:
        code = definition.__code__
        return sources.locate(code.co_filename, code.co_firstlineno, code.co_name)
    if not anatomy.is_a(definition, type):
        wrapped = anatomy.namespace(definition).get("__wrapped__")
        return locate(wrapped) if type(wrapped) is types.FunctionType else None
    name = name_of(definition)
    heading = re.compile(rf"\s*(class\s+{re.escape(name)}\b|{re.escape(name)}\s*=.*['\"]{re.escape(name)}['\"])")
    for method in methods(definition):
        code = method.__code__
        if lines := [line for line in _matches(heading, code.co_filename) if line <= code.co_firstlineno]:
            return sources.locate(code.co_filename, lines[-1], name)
    file = anatomy.namespace(sys.modules.get(definition.__module__)).get("__file__")
    files = [file] if file else [name for name in list(linecache.cache) if sources.cell_name(name)]
    found = [(file, line) for file in files for line in _matches(heading, file)]
    return sources.locate(*found[-2 if superseded and len(found) > 1 else -1], name) if found else None


def _matches(pattern: re.Pattern[str], file: str) -> list[int]:
    return [number for number, line in enumerate(linecache.getlines(file), 1) if pattern.match(line)]
