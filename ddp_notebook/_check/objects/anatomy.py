"""The parts of an object as a user would name them. Nothing here runs a method that the user wrote."""

import collections
import functools
import keyword
import math
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ddp_notebook._internals import torch_pickling

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
CONTAINERS = frozenset({tuple, list, dict, set, frozenset})
_SEQUENCES = (list, tuple, collections.deque)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()))
HEAP_TYPE = 1 << 9  # the flag of a class that is not built in
_NAMED_MEMBERS = ("__self__", "__func__")

# What a step adds to a path's cost. The cheapest path is the one that a user would write.
_SUBMODULE, _PUBLIC, _CLUMSY, _PRIVATE, _HIDDEN = 0.1, 1.0, 3.0, 4.0, 1000.0


class PathStep(NamedTuple):
    """From an expression to one of its parts: `before + expression + after`."""

    after: str
    cost: float = _PUBLIC
    before: str = ""
    attribute: str = ""  # empty for an item

    @property
    def hidden(self) -> bool:
        """True for a part that no expression leads to, such as one that `__getstate__` made."""
        return self.cost >= _HIDDEN

    def apply(self, expression: str) -> str:
        return expression if self.hidden else f"{self.before}{expression}{self.after}"

    def then(self, other: "PathStep") -> "PathStep":
        return PathStep(self.after + other.after, self.cost + other.cost, other.before + self.before, self.attribute)


Part = tuple[PathStep, Any]
STATE = PathStep("(in its pickled state)", _HIDDEN)
CLASS = PathStep(")", _CLUMSY, "type(", "__class__")


def is_a(obj: object, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` without asking the object, which a proxy would answer by running code."""
    return issubclass(type(obj), kinds)


def is_from(obj: object, module: str, name: str) -> bool:
    """Whether `obj` is a `module.name`. It imports nothing: without the module there are no instances."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and type.__subclasscheck__(kind, type(obj))


def lookup(kind: type, name: str) -> Any:
    """A class attribute as it was defined, or None."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def namespace(obj: object) -> dict[Any, Any]:
    kind: type = type(obj)
    if not _has_plain_dict(kind):
        return {}
    found = object.__getattribute__(obj, "__dict__")
    return found if is_a(found, dict) else {}


@functools.cache
def _has_plain_dict(kind: type) -> bool:
    return isinstance(lookup(kind, "__dict__"), (types.GetSetDescriptorType, types.MemberDescriptorType))


@functools.lru_cache(maxsize=1 << 14)
def attribute(name: str) -> PathStep:
    cost = _PRIVATE if name.startswith("_") else _PUBLIC
    if name.isidentifier() and name.isascii() and not keyword.iskeyword(name):
        return PathStep(f".{name}", cost, "", name)
    return PathStep(f", {name!r})", cost + _PUBLIC, "getattr(", name)


def subscript(key: object) -> PathStep | None:
    return PathStep(f"[{key!r}]") if _is_literal(key) else None


def _is_literal(key: Any) -> bool:
    if type(key) is tuple:
        return len(key) <= 8 and all(type(item) is not tuple and _is_literal(item) for item in key)
    if type(key) in (str, bytes):
        return len(key) <= 200
    if type(key) is int:
        return key.bit_length() <= 256
    return key is None or type(key) is bool or (type(key) is float and math.isfinite(key))


def parts(obj: Any, kept: Sequence[int] | None = None) -> list[Part]:
    return [*attributes(obj), *items(obj, kept)]


def attributes(obj: Any) -> Iterator[Part]:
    kind: type = type(obj)
    if kind in CONTAINERS or kind is types.FrameType:  # on Python 3.10, a frame's fields lead to all of its globals
        return
    if is_a(obj, type):
        yield from _class_attributes(obj)
        return
    if kind is types.FunctionType:
        yield from _function_parts(obj)
    elif kind is types.BuiltinMethodType:
        yield attribute("__self__"), obj.__self__
    elif is_a(obj, BaseException):
        yield attribute("args"), vars(BaseException)["args"].__get__(obj)
    own = namespace(obj)
    registries = torch_pickling.module_registries(obj, own)
    for registry in registries.values():
        yield from _registered(obj, registry)
    shadowed = _data_descriptors(kind)
    for name, value in list(dict.items(own)):
        if type(name) is str and name not in registries:
            yield (PathStep(f")[{name!r}]", _PRIVATE, "vars(", name) if name in shadowed else attribute(name)), value
    for name, member in _members(kind):
        try:
            yield attribute(name), member.__get__(obj)
        except AttributeError:  # an empty slot
            continue


def _registered(module: Any, registry: dict[str, Any]) -> Iterator[Part]:
    numbered = is_from(module, "torch.nn", "Sequential") or is_from(module, "torch.nn", "ModuleList")
    keyed = is_from(module, "torch.nn", "ModuleDict") or is_from(module, "torch.nn", "ParameterDict")
    for position, (name, value) in enumerate(registry.items()):
        if keyed:
            yield PathStep(f"[{name!r}]", _SUBMODULE), value
        elif name.isdigit() and is_from(module, "torch.nn", "ParameterList"):
            yield PathStep(f"[{name}]", _SUBMODULE), value
        elif name.isdigit() and numbered and is_from(value, "torch.nn", "Module"):
            yield PathStep(f"[{position}]", _SUBMODULE), value
        else:
            step = attribute(name)
            yield step._replace(cost=step.cost - _PUBLIC + _SUBMODULE), value


@functools.cache
def _members(kind: type) -> list[tuple[str, Any]]:
    """Slots, and the fields of built-in types, such as a partial's `func`."""
    return [
        (name, member)
        for base in kind.__mro__
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and (name in _NAMED_MEMBERS or not name.startswith("__"))
    ]


@functools.cache
def _data_descriptors(kind: type) -> frozenset[str]:
    return frozenset(name for base in kind.__mro__ for name, value in vars(base).items() if is_a(value, property))


def _class_attributes(kind: type) -> Iterator[Part]:
    for name, value in vars(kind).items():
        as_stored = type(value) is types.FunctionType or lookup(type(value), "__get__") is None
        yield (attribute(name) if as_stored else PathStep(f")[{name!r}]", _CLUMSY, "vars(", name)), value
    for position, base in enumerate(kind.__bases__):
        yield PathStep(f".__bases__[{position}]", _CLUMSY, "", "__bases__"), base


def _function_parts(function: types.FunctionType) -> Iterator[Part]:
    code = function.__code__
    for position, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
        try:
            yield PathStep(f".__closure__[{position}].cell_contents", _PRIVATE, "", name), cell.cell_contents
        except ValueError:  # an empty cell
            continue
    for name in dict.fromkeys(_names_in(code)):
        if name in function.__globals__:
            yield PathStep(f".__globals__[{name!r}]", _PRIVATE, "", name), function.__globals__[name]
    for name in ("__defaults__", "__kwdefaults__"):
        if value := getattr(function, name):
            yield attribute(name), value


def captured(function: types.FunctionType) -> dict[str, Any]:
    return {step.attribute: value for step, value in _function_parts(function) if step.after.startswith(".__closure__")}


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def columns(obj: Any) -> list[Sequence[Any]]:
    """A container's items by position: one column, or a mapping's keys and its values."""
    kind = type(obj)
    if kind is list or kind is tuple:
        return [obj]
    if kind is types.MappingProxyType:
        return [list(obj), list(obj.values())]
    mapping: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
    if issubclass(kind, dict):
        return [list(mapping.keys(obj)), list(mapping.values(obj))]
    base: Any
    for base in (*_SEQUENCES, set, frozenset, *_VIEWS):
        if issubclass(kind, base):
            return [list(base.__iter__(obj))]
    if is_from(obj, "numpy", "ndarray") and obj.dtype.kind == "O":
        return [list(obj.flat)]
    return []


def contents(obj: Any, kept: Sequence[int] | None = None) -> list[Any]:
    found = columns(obj)
    if kept is None:
        return [item for row in zip(*found, strict=True) for item in row]
    return [column[position] for position in kept for column in found]


def items(obj: Any, kept: Sequence[int] | None = None) -> Iterator[Part]:
    """With `kept`, only the items at those positions."""
    found = columns(obj)
    if not found:
        return
    first = found[0]
    fields = lookup(type(obj), "_fields") if is_a(obj, tuple) else None
    flat = ".flat" if is_from(obj, "numpy", "ndarray") and obj.ndim != 1 else ""
    indexed = is_a(obj, _SEQUENCES) or is_from(obj, "numpy", "ndarray")
    for position in range(len(first)) if kept is None else kept:
        if position >= len(first):  # user code shrank it since
            break
        item = first[position]
        if len(found) == 2:
            step = subscript(item)
            yield step or PathStep(f".values())[{position}]", _CLUMSY, "list("), found[1][position]
            if step is None:
                yield PathStep(f")[{position}]", _CLUMSY, "list("), item
        elif type(fields) is tuple and len(fields) == len(first):
            yield attribute(fields[position]), item
        else:
            yield (PathStep(f"{flat}[{position}]") if indexed else PathStep(f")[{position}]", _CLUMSY, "list(")), item
