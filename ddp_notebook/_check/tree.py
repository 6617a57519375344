"""The tree that a report shows: every path to a culprit, and as much of the rest as there is room for."""

import collections
import itertools
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from ddp_notebook._check.blame.graph import Graph, GraphNode
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.objects.anatomy import PathStep
from ddp_notebook._internals import torch_pickling
from ddp_notebook._results.report import Node, Status, Tree

_MOST_NODES = 2500
_MOST_CHILDREN = 40
_MOST_LAYERS = 200  # of one module
_MOST_VALUES = 20  # plain values shown beneath one object
_LONGEST_SUMMARY = 40


class Mark(NamedTuple):
    status: Status
    error: str = ""
    finding: int | None = None


class _Leaf(NamedTuple):
    step: PathStep
    obj: Any
    status: Status


def build(graph: Graph, transport: str, marks: Mapping[GraphNode, Mark]) -> Tree:
    """`marks` holds the culprits to draw."""
    holders = {place for marked in marks for place in marked.lineage()}
    sizes, worthwhile = _weigh(graph, holders)
    # Each entry is a place or a leaf, its parent's index and its path. It grows as it is read: breadth first.
    entries: list[tuple[GraphNode | _Leaf, int | None, str]] = [(graph.root, None, graph.root.step.after)]
    omitted: dict[int, int] = {}
    for index, (entry, _, path) in enumerate(entries):
        if isinstance(entry, GraphNode):
            room, most_layers = min(_MOST_CHILDREN, _MOST_NODES - len(entries)), 2 * _MOST_NODES - len(entries)
            chosen, omitted[index] = _children(entry, holders, worthwhile, room, most_layers)
            entries += [(child, index, child.step.apply(path) if entry.anchor is entry else path) for child in chosen]
    indices = {entry: index for index, (entry, _, _) in enumerate(entries) if isinstance(entry, GraphNode)}
    guilty = {place for marked, mark in marks.items() if mark.status != "warning" for place in marked.lineage()}
    nodes = []
    for index, (entry, parent, path) in enumerate(entries):
        label, kind, summary = _label(entry.step), definitions.name_of(type(entry.obj)), _summary(entry.obj)
        if isinstance(entry, _Leaf):
            nodes.append(Node(parent, label, path, kind, entry.status, summary=summary))
            continue
        links = [(step, place) for step, place in entry.links[:_MOST_CHILDREN] if place in indices and not step.hidden]
        holds = entry in guilty or any(place in marks and place in guilty for _, place in links)
        mark = marks.get(entry, Mark("fine"))
        status = "holds-culprit" if holds and mark.status in ("fine", "warning") else mark.status
        drawn = tuple((_label(step), indices[place]) for step, place in links)
        nodes.append(
            Node(
                parent,
                label,
                path,
                kind,
                status,
                sizes[entry],
                summary,
                mark.error,
                mark.finding,
                drawn,
                omitted[index],
            )
        )
    return Tree(transport, tuple(nodes))


def _weigh(graph: Graph, holders: set[GraphNode]) -> tuple[collections.Counter[GraphNode], set[GraphNode]]:
    """Tensor bytes by branch, and the places worth drawing: not the scaffolding of reduce values."""
    sizes: collections.Counter[GraphNode] = collections.Counter()
    counted = set()
    for place in graph.order:
        storage = torch_pickling.storage_of(place.obj)
        if storage is not None and (key := torch_pickling.identity(storage)) not in counted:
            counted.add(key)
            sizes[place] = storage.nbytes()
    for place in reversed(graph.order):
        if place.parent and place in sizes:
            sizes[place.parent] += sizes[place]
    return sizes, holders | {place for place in graph.order if place.anchor is place and not _is_empty(place.obj)}


def _is_empty(obj: Any) -> bool:
    return type(obj) in (tuple, list, dict, set, collections.OrderedDict) and not obj


def _children(
    place: GraphNode, holders: set[GraphNode], worthwhile: set[GraphNode], room: int, most_layers: int
) -> tuple[list[GraphNode | _Leaf], int]:
    """Layers have room of their own, since they are what people search for."""
    places = [child for child in place.children if child in worthwhile]
    layers = (child for child in places if anatomy.is_from(child.obj, "torch.nn", "Module"))
    first = set(itertools.islice(layers, max(min(most_layers, _MOST_LAYERS), 0)))
    chosen: list[GraphNode | _Leaf] = [child for child in places if child in holders or child in first]
    others: list[GraphNode | _Leaf] = [_Leaf(step, value, "left-out") for step, value in place.left_out]
    others += [child for child in places if child not in holders and child not in first]
    values, unseen = _values(place, room > len(others))
    others += values
    return [*chosen, *others[: max(room, 0)]], unseen + max(len(others) - max(room, 0), 0)


def _values(place: GraphNode, wanted: bool) -> tuple[list[_Leaf], int]:
    """The plain values in an object, which the survey does not record, and how many more it has."""
    obj, visit = place.obj, place.visit
    if visit.fault or visit.parts == () or definitions.is_definition(obj):
        return [], 0
    if visit.kept is not None:
        kept = set(visit.kept)
        first = itertools.islice((position for position in range(len(obj)) if position not in kept), 5 * wanted)
        parts = list(anatomy.items(obj, list(first)))
        return [_Leaf(step, value, "fine") for step, value in parts], max(len(obj) - len(kept) - len(parts), 0)
    plain = [
        _Leaf(step, value, "fine")
        for step, value in itertools.islice(itertools.chain(anatomy.attributes(obj), anatomy.items(obj)), 200)
        if type(value) in anatomy.ATOMS and not step.attribute.startswith("_")
    ]
    return plain[:_MOST_VALUES], len(plain[_MOST_VALUES:])


def _label(step: PathStep) -> str:
    return f"{step.before}…{step.after}" if step.before else step.after


def _summary(obj: Any) -> str:
    kind = type(obj)
    if kind in (str, bytes):
        return repr(obj[:_LONGEST_SUMMARY]) + "…" * (len(obj) > _LONGEST_SUMMARY)
    if kind in anatomy.ATOMS:
        return repr(obj) if kind is not int or obj.bit_length() < 128 else "a large number"
    if torch_pickling.is_tensor(obj):
        shape, dtype, device, _ = torch_pickling.facts(obj)
        return f"{dtype} {'nested' if shape is None else list(shape)}" + (f" on {device}" if device != "cpu" else "")
    if kind is types.FunctionType or issubclass(kind, type):
        return definitions.name_of(obj)
    base: Any
    for base in (dict, list, tuple, set, frozenset, collections.deque):
        if issubclass(kind, base):
            count = base.__len__(obj)
            return f"{count:,} item{'s' * (count != 1)}"
    if anatomy.is_from(obj, "numpy", "ndarray"):
        return f"{obj.dtype} {list(obj.shape)}"
    return ""
