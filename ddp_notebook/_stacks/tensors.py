"""Describes the tensors in the frames that an exception passed through. None of the user's code runs for it."""

import ast
import contextlib
import itertools
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from ddp_notebook._code import frames, syntax
from ddp_notebook._internals import interpreter, torch_modules, torch_sharding
from ddp_notebook._protocol.events import Held, Holding

_MOST_FRAMES, _MOST_IN_A_FRAME, _MOST_ITEMS = 4, 48, 8


def held_at(error: BaseException) -> Holding:
    """Also those off the failing line, since a peer may have failed at another line of the same function."""
    walked = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if frames.runs_users_code(frame)]
    return Holding(tuple(held for frame, line in walked[::-1][:_MOST_FRAMES] for held in _in_frame(frame, line)))


def _in_frame(frame: FrameType, line: int) -> Iterator[Held]:
    own, place = interpreter.variables(frame), frames.locate(frame, line)
    scope, nodes = {**frame.f_globals, **own}, syntax.references(frame.f_code.co_filename, line)
    bases = {id(node.value) for node in nodes if isinstance(node, (ast.Attribute, ast.Subscript))}
    on_the_line: dict[str, torch.Tensor] = {}
    for node in nodes:
        value, name = _look_up(node, scope), ast.unparse(node)
        if id(node) not in bases or issubclass(type(value), torch.Tensor):
            on_the_line |= _tensors(name, value, of_layers=True)
    others = dict(pair for name, value in own.items() for pair in _tensors(name, value, of_layers=False))
    for name, tensor in itertools.islice((on_the_line | others).items(), _MOST_IN_A_FRAME):
        with contextlib.suppress(Exception):  # a subclass answers for itself
            yield Held(place, name, _describe(tensor), name in on_the_line)


def _look_up(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """None for what only running code could give."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return scope.get(name)
        case ast.Attribute(base, name):
            owner = _look_up(base, scope)
            return (
                torch_modules.members(owner).get(name)
                if issubclass(type(owner), torch.nn.Module)
                else _vars(owner).get(name)
            )
        case ast.Subscript(base, index) if type(key := _look_up(index, scope)) in (int, str):
            return dict(_items(_look_up(base, scope))).get(key)
    return None


def _vars(obj: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(obj, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _items(value: Any) -> Iterator[tuple[object, object]]:
    kind = type(value)
    if issubclass(kind, dict):
        yield from itertools.islice(dict.items(value), 256)
    elif issubclass(kind, (list, tuple)):
        yield from enumerate(itertools.islice((list if issubclass(kind, list) else tuple).__iter__(value), 256))
    elif issubclass(kind, Mapping):  # a UserDict, as a tokenizer's batch is
        yield from _items(_vars(value).get("data"))


def _tensors(name: str, value: Any, *, of_layers: bool) -> Iterator[tuple[str, torch.Tensor]]:
    if issubclass(type(value), torch.Tensor):
        yield name, value
    elif issubclass(type(value), torch.nn.Module):
        if of_layers and (weight := torch_modules.own_tensors(value).get("weight")) is not None:
            yield f"{name}.weight", weight
    else:
        for key, item in itertools.islice(_items(value), _MOST_ITEMS):
            if type(key) in (int, str) and issubclass(type(item), torch.Tensor) and isinstance(item, torch.Tensor):
                yield f"{name}[{key!r}]", item


def _describe(tensor: Any) -> str:
    shape = "[nested]" if tensor.is_nested else list(tensor.shape)
    spread = f", {', '.join(map(str, tensor.placements))}" if torch_sharding.is_distributed(tensor) else ""
    return f"{str(tensor.dtype).removeprefix('torch.')}{shape} on {tensor.device}{spread}"
