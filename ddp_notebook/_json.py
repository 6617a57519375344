"""Dataclasses to JSON values and back, checked against their annotations. Nothing here runs code from the data."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Reader = Callable[[Any], Any]

# Field metadata for what lives only in this process, such as a rank's return value.
UNSAVED = types.MappingProxyType({"saved": False})
_NON_FINITE = ("nan", "inf", "-inf")  # JSON has no numbers for these, so they travel as text


class Malformed(ValueError):
    """A JSON value that does not have the shape of its dataclass."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.where: list[str] = []

    def __str__(self) -> str:
        return f"{'.'.join(reversed(self.where)) or 'the top level'} {self.args[0]}"


def encode(value: Any) -> Any:
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    kind: type = type(value)
    return {field.name: encode(getattr(value, field.name)) for field in _saved_fields(kind)}


def decode(kind: type[T], data: object) -> T:
    """Fields that `data` lacks take their defaults, so adding a field with a default keeps old files readable."""
    return typing.cast(T, _reader(typing.cast(type, kind))(data))


def prepare(hint: Any) -> None:
    """Does now what the first `decode` of this type would have to."""
    _reader(hint)
    is_record = isinstance(hint, type) and dataclasses.is_dataclass(hint)
    for part in typing.get_type_hints(hint).values() if is_record else typing.get_args(hint):
        if part is not ... and typing.get_origin(hint) is not Literal:
            prepare(part)
    if is_record:
        _field_readers(hint)


@functools.cache
def _saved_fields(kind: type) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.metadata.get("saved", True)]


@functools.cache
def _reader(hint: Any) -> Reader:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return functools.partial(_read_choice, arguments)
    if origin in (types.UnionType, typing.Union):
        present = [argument for argument in arguments if argument is not type(None)]
        read = _reader(present[0])
        return lambda data: data if data is None or type(data) in present[1:] else read(data)
    if origin is tuple and arguments[-1] is ...:
        return functools.partial(_read_items, arguments[0], _reader(arguments[0]))
    if origin is tuple:
        return functools.partial(_read_row, [_reader(argument) for argument in arguments])
    if origin in (dict, Mapping):
        value = _reader(arguments[1])
        return lambda data: {key: value(entry) for key, entry in _expect(dict, data).items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return functools.partial(_read_dataclass, hint)
    return _read_float if hint is float else functools.partial(_expect, hint)


@functools.cache
def _field_readers(kind: type) -> list[tuple[str, Reader, bool]]:
    hints, missing = typing.get_type_hints(kind), dataclasses.MISSING
    return [
        (field.name, _reader(hints[field.name]), field.default is missing and field.default_factory is missing)
        for field in _saved_fields(kind)
    ]


def _expect(kind: type, data: Any) -> Any:
    if type(data) is not kind:
        raise Malformed(f"holds {type(data).__name__} where {kind.__name__} belongs")
    return data


def _read_float(data: Any) -> float:
    return float(data if type(data) is int or data in _NON_FINITE else _expect(float, data))


def _read_choice(choices: tuple[Any, ...], data: Any) -> Any:
    if data not in choices:
        raise Malformed(f"is not one of {', '.join(map(str, choices))}")
    return data


def _read_items(kind: Any, read: Reader, data: Any) -> tuple[Any, ...]:
    items = _expect(list, data)
    is_ready = kind in (int, float, str) and set(map(type, items)) <= {kind}
    return tuple(items if is_ready else map(read, items))


def _read_row(readers: list[Reader], data: Any) -> tuple[Any, ...]:
    if len(_expect(list, data)) != len(readers):
        raise Malformed(f"has {len(data)} items where {len(readers)} belong")
    return tuple(read(item) for read, item in zip(readers, data, strict=True))


def _read_dataclass(kind: type, data: Any) -> Any:
    _expect(dict, data)
    values = {}
    for name, read, required in _field_readers(kind):
        try:
            if name in data:
                values[name] = read(data[name])
            elif required:
                raise Malformed("is missing")
        except Malformed as error:
            error.where.append(name)
            raise
    return kind(**values)
