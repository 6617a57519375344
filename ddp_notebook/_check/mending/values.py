"""Source for a value, where a short expression makes an equal one."""

import argparse
import logging
import math
import os
import pathlib
import re
import sys
import types
from collections.abc import Callable
from typing import Any

from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame import causes
from ddp_notebook._check.objects import anatomy
from ddp_notebook._check.transports import importability
from ddp_notebook._code import sources

_LONGEST, _MOST_ITEMS, _DEEPEST = 1000, 100, 6
_SHORTEST_SETTING, _SHORTEST_PART = 4, 8  # shorter values of the environment match by chance


def is_plain(value: Any) -> bool:
    try:
        return bool(expression(value, str))
    except Cannot:
        return False


def expression(value: Any, use: Callable[[str], str], depth: int = _DEEPEST) -> str:
    """`use` imports a module, and gives its name."""
    if not depth or (type(value) in (*anatomy.CONTAINERS,) and len(value) > _MOST_ITEMS):
        raise Cannot
    text = _spell(value, use, lambda part: expression(part, use, depth - 1))
    if len(text) > _LONGEST:
        raise Cannot
    return text


def _spell(value: Any, use: Callable[[str], str], inner: Callable[[Any], str]) -> str:
    kind = type(value)
    is_number = kind is int and value.bit_length() < _LONGEST
    if (kind in (str, bytes) or is_number) and (lookup := _from_environment(value, use)):
        return lookup
    if kind is float and not math.isfinite(value):
        return f'float("{value}")'
    if (kind in anatomy.ATOMS and kind is not int) or is_number or kind is range:
        return repr(value)
    if kind is dict:
        return "{" + ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
    if kind in anatomy.CONTAINERS:
        items = ", ".join(map(inner, value))
        forms: dict[type, str] = {list: f"[{items}]", tuple: f"({items}{',' * (len(value) == 1)})"}
        return forms.get(kind) or f"{kind.__name__}([{items}])"
    if kind in (argparse.Namespace, types.SimpleNamespace) and all(map(str.isidentifier, vars(value))):
        fields = ", ".join(f"{name}={inner(item)}" for name, item in vars(value).items())
        return f"{use(kind.__module__)}.{kind.__name__}({fields})"
    if kind is type(pathlib.Path()):
        return f"{use('pathlib')}.Path({str(value)!r})"
    if kind is re.Pattern:
        return f"{use('re')}.compile({value.pattern!r}, {value.flags})"
    if issubclass(kind, logging.Logger):
        return f"{use('logging')}.getLogger({value.name!r})"
    if anatomy.is_from(value, "torch", "dtype"):
        return use("torch") + str(value).removeprefix("torch")
    if anatomy.is_from(value, "torch", "device"):
        return f"{use('torch')}.device({str(value)!r})"
    if home := home_of(value):
        return home[1] if home[0] == "builtins" else f"{use(home[0])}.{home[1]}"
    raise Cannot


def _from_environment(value: str | bytes | int, use: Callable[[str], str]) -> str:
    """What came from the environment is read from it again, and never written out."""
    text = str(value) if isinstance(value, int) else os.fsdecode(value)
    if len(text) >= _SHORTEST_SETTING and (name := next((k for k, v in os.environ.items() if v == text), "")):
        lookup = f"{use('os')}.environ[{name!r}]"
        return {int: f"int({lookup})", bytes: f"{lookup}.encode()"}.get(type(value), lookup)
    for name, setting in os.environ.items():
        shorter, longer = sorted((setting, text), key=len)
        if (
            len(shorter) >= _SHORTEST_PART
            and shorter in longer
            and not any(map(os.path.exists, setting.split(os.pathsep)))
        ):
            raise Cannot(f"It holds text from the environment variable {name}, which must not go into a file.")
    return ""


def home_of(value: Any) -> tuple[str, str] | None:
    """The shortest module and name by which another process can import a function or class."""
    if not callable(value) or anatomy.is_from(value, "torch.nn", "Module"):
        return None
    module = value.__module__ if _has_own_name(value) else anatomy.namespace(value).get("__module__")
    if not isinstance(module, str) or module in sources.MAIN_MODULES:
        return None
    name = causes.qualified_name(value)
    if type(value) is types.BuiltinFunctionType:
        module, name = module.lstrip("_") if module.lstrip("_") in sys.modules else module, value.__name__
    parts = module.split(".")
    for candidate in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
        if anatomy.namespace(sys.modules.get(candidate)).get(name) is value:
            return None if importability.missing(candidate, name, inherits=True) else (candidate, name)
    return None


def _has_own_name(value: Any) -> bool:
    return anatomy.is_a(value, (type, types.FunctionType, types.BuiltinFunctionType))
