"""Reads from the last nodes of a loss's graph how it was reduced and scaled."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ddp_notebook._internals import torch_modules, torch_sharding
from ddp_notebook._protocol.measures import Loss

_MOST_NODES = 16
_KEEPING = ("Clone", "ToCopy", "View", "Squeeze", "Alias", "Neg", "_DDPSink")


def describe(loss: torch.Tensor) -> Loss:
    value, scale, number = float(torch_sharding.local(loss).detach().sum()), 1.0, 0
    node: Any = loss.grad_fn
    with contextlib.suppress(RuntimeError):  # what a node saved may be gone
        for _ in range(_MOST_NODES):
            name = node.name() if node else ""
            edges = [edge for edge in node.next_functions if edge[0] is not None] if node else []
            if reduction := torch_modules.reduction_of(node) if node else None:
                return Loss(value, reduction[0], scale, reduction[1])
            if name.startswith(("AddB", "SubB")):
                return Loss(value, "", scale, sums=tuple(itertools.islice(_sums(node, scale), _MOST_NODES)))
            if name.startswith(("Mul", "Div")) and len(edges) == 1 and (factor := torch_modules.constant_of(node)):
                scale *= factor if name.startswith("Mul") else 1 / factor
            elif not any(word in name for word in _KEEPING) or not edges:
                break
            node, number = edges[min(number, len(edges) - 1)]
    return Loss(value, "", scale)


def _sums(node: Any, scale: float, depth: int = _MOST_NODES) -> Iterator[tuple[float, int]]:
    name, below = node.name(), [each for each, _ in node.next_functions if each is not None]
    if reduction := torch_modules.reduction_of(node):
        yield from [(scale, torch_modules.summed_by(node))] * (reduction[0] == "sum")
        return
    if name.startswith(("Mul", "Div")) and len(below) == 1 and (factor := torch_modules.constant_of(node)):
        scale *= factor if name.startswith("Mul") else 1 / factor
    elif not name.startswith(("AddB", "SubB")) and not any(word in name for word in _KEEPING):
        return
    for each in below if depth else ():
        yield from _sums(each, scale, depth - 1)
