"""Finds how a module reaches tensors and layers that DataParallel does not replicate."""

import contextlib
import functools
import types
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ddp_notebook._internals import names
from ddp_notebook._internals import torch_data_parallel as private
from ddp_notebook._training import batches

_MOST_OBJECTS = 50_000  # for each attribute: a module may hold its whole dataset, or its Trainer
_DEEPEST = 8


@dataclass(frozen=True)
class Reference:
    """One way from an attribute to a tensor."""

    attribute: str  # `model.block.layers`
    path: str  # `model.block.layers[0]`: it goes no further than the first layer or function on the way
    tensor: torch.Tensor
    through: Any = None  # that layer or function


def module_paths(root: nn.Module) -> dict[int, str]:
    """Each registered module's path, by its id."""
    paths = {id(root): "model"}
    for module in root.modules():
        for name, child in module.named_children():
            paths.setdefault(id(child), paths[id(module)] + step(module, name))
    return paths


def step(module: nn.Module, name: str) -> str:
    if name.isdigit():
        return f"[{name}]"
    return f"[{name!r}]" if isinstance(module, (nn.ModuleDict, nn.ParameterDict)) else f".{name}"


def registered(root: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and buffers, by path."""
    paths = module_paths(root)
    for module in root.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            yield paths[id(module)] + step(module, name), tensor


def attributes(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """What the replicas share with the original, by path."""
    paths = module_paths(root)
    for module in root.modules():
        of_class = {name: value for base in type(module).__mro__ for name, value in vars(base).items()}
        shared = {name: value for name, value in of_class.items() if isinstance(value, (torch.Tensor, list, dict))}
        for name, value in (shared | private.plain_attributes(module)).items():
            if not name.startswith("__") and name != names.LIGHTNING_TRAINER.attribute:
                yield f"{paths[id(module)]}.{name}", value


def references(attribute: str, value: Any) -> Iterator[Reference]:
    """The tensors that `value` leads to, nearest first."""
    start = Reference(attribute, attribute, torch.Tensor())
    queue, seen = deque([(value, start, 0)]), set[int]()
    while queue and len(seen) < _MOST_OBJECTS:
        value, way, depth = queue.popleft()
        if value is None or isinstance(value, (str, int, float, type, types.ModuleType)) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield replace(way, tensor=value)
        elif depth < _DEEPEST:
            if way.through is None and callable(value):
                way = replace(way, through=value)
            for text, part in _parts(value):
                queue.append((part, way if way.through is not None else replace(way, path=way.path + text), depth + 1))


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        plain = [
            item
            for item in private.plain_attributes(value).values()
            if isinstance(item, torch.Tensor) or callable(item)
        ]
        reached = [*value.parameters(), *value.buffers(), *plain]
    elif isinstance(value, types.MethodType):
        reached = [value.__self__, value.__func__]
    elif isinstance(value, functools.partial):
        reached = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.FunctionType):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        reached = [
            *(value.__defaults__ or ()),
            *(item for item in named if isinstance(item, (nn.Module, torch.Tensor))),
        ]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                reached.append(cell.cell_contents)
    elif isinstance(value, weakref.ref):
        reached = [value()]
    elif isinstance(value, (set, frozenset)):
        reached = list(value)
    elif isinstance(value, (Mapping, list, tuple, deque)):
        return batches.parts(value)[:_MOST_OBJECTS]
    else:
        return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()] or batches.parts(value)
    return [("", item) for item in reached]
