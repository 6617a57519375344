"""Gives each object that a transport met its most natural path: the cheapest, by `anatomy`'s costs."""

import collections
import heapq
import itertools
import types
from collections.abc import Iterator
from typing import Any

from ddp_notebook._check.objects import anatomy, definitions, properties
from ddp_notebook._check.objects.anatomy import Part, PathStep
from ddp_notebook._check.survey import Survey, Visit
from ddp_notebook._internals import torch_pickling

_WRAPPING = anatomy.CONTAINERS | {collections.OrderedDict, types.CellType}
_SEARCH_DEPTH, _SEARCH_SIZE = 3, 5000  # how far to look for a part that a hook took from deeper down


class GraphNode:
    """An object, and the way to it."""

    __slots__ = ("anchor", "children", "inbound", "left_out", "links", "obj", "parent", "step", "visit")

    def __init__(self, visit: Visit, parent: "GraphNode | None", step: PathStep) -> None:
        self.visit, self.obj, self.parent, self.step = visit, visit.obj, parent, step
        # The nearest place that an expression leads to: this one, unless it exists only while being sent.
        self.anchor: GraphNode = parent.anchor if parent and (step.hidden or parent.anchor is not parent) else self
        self.children: list[GraphNode] = []
        self.inbound: list[tuple[GraphNode, PathStep]] = []  # every reference to it, without the shortcuts
        self.links: list[tuple[PathStep, GraphNode]] = []  # its parts that have a better path elsewhere
        self.left_out: list[Part] = []

    def lineage(self) -> Iterator["GraphNode"]:
        """This place, then its parent, up to the root."""
        place: GraphNode | None = self
        while place:
            yield place
            place = place.parent

    @property
    def path(self) -> str:
        steps = [place.step for place in self.anchor.lineage()]
        return "".join([*(step.before for step in steps), *(step.after for step in reversed(steps))])


class Graph:
    def __init__(self, survey: Survey, name: str) -> None:
        self.survey, self._visits = survey, survey.visits
        real = survey.visits.get(id(survey.root)) if survey.entries is None else None
        self.root = GraphNode(real or Visit(survey.root, ()), None, PathStep(name))
        self.places = {id(survey.root): self.root} if real else {}
        self.order = [self.root]  # a parent comes before its children
        self._queue: list[tuple[float, int, GraphNode, PathStep, Visit, bool]] = []
        self._ticket = itertools.count()
        self._offer(self.root, 0.0, survey.entries or [], survey.shortcuts)
        if real:
            self._expand(self.root, 0.0)
        while self._queue:
            self._settle(*heapq.heappop(self._queue))

    def _settle(self, cost: float, _: int, parent: GraphNode, step: PathStep, visit: Visit, shortcut: bool) -> None:
        place = self.places.get(id(visit.obj))
        if place is None:
            place = self.places[id(visit.obj)] = GraphNode(visit, parent, step)
            parent.children.append(place)
            self.order.append(place)
            self._expand(place, cost)
        elif not shortcut:
            parent.links.append((step, place))
        if not shortcut:
            place.inbound.append((parent, step))

    def _expand(self, place: GraphNode, cost: float) -> None:
        visit = place.visit
        if visit.parts is None:
            self._offer(place, cost, list(anatomy.items(visit.obj, visit.kept)), [])
        elif visit.parts:
            shortcuts = [] if torch_pickling.is_tensor(visit.obj) else list(properties.shortcuts(visit.obj))
            self._offer(place, cost, self._name_parts(place), shortcuts)
        elif torch_pickling.is_dense(visit.obj):
            place.left_out = list(anatomy.attributes(visit.obj))

    def _offer(self, place: GraphNode, cost: float, parts: list[Part], shortcuts: list[Part]) -> None:
        for shortcut, group in enumerate((parts, shortcuts)):
            for step, value in group:
                if visit := self._visits.get(id(value)):
                    entry = (cost + step.cost, next(self._ticket), place, step, visit, bool(shortcut))
                    heapq.heappush(self._queue, entry)

    def _name_parts(self, place: GraphNode) -> list[Part]:
        """Match what the transport took from an object with the attributes and items that hold it."""
        obj, visit = place.obj, place.visit
        natural = [
            (step, value)
            for step, value in anatomy.parts(obj, visit.kept)
            if type(value) not in anatomy.ATOMS and step.attribute != "__objclass__"  # an enum member's own class
        ]
        own = {id(value) for _, value in natural}
        met, unnamed, keys = self._unwrap(visit, own)
        named = [part for part in natural if id(part[1]) in met]
        absent = [part for part in natural if id(part[1]) not in met]
        deeper = _search(natural if visit.fault else absent, unnamed) if unnamed else {}
        for key, value in unnamed.items():
            if value is type(obj):
                named.append((anatomy.CLASS if self._is_sent_whole(value) else anatomy.STATE, value))
            else:
                named.append((deeper.get(key, anatomy.STATE), value))
        if not visit.fault and not definitions.is_definition(obj):
            used = keys | {step.attribute for step in deeper.values()}
            place.left_out = [
                (step, value)
                for step, value in absent
                if step.attribute
                and step.attribute not in used
                and id(value) not in self._visits
                and _is_notable(value)
            ]
        return named

    def _unwrap(self, visit: Visit, own: set[int]) -> tuple[set[int], dict[int, Any], set[str]]:
        """Open the containers that only carry its state. Returns the ids met, the strangers, and the keys in use."""
        met: set[int] = set()
        unnamed: dict[int, Any] = {}
        keys: set[str] = set()
        pending = list(visit.contents())
        while pending:
            part = pending.pop()
            if type(part) in anatomy.ATOMS or id(part) in met:
                continue
            met.add(id(part))
            inner = self._visits.get(id(part))
            if id(part) in own or inner is None or inner is visit:
                continue
            if type(part) in _WRAPPING and not inner.fault:
                pending += inner.contents()
                if type(part) is dict and inner.kept is None:
                    keys.update(key for key, value in part.items() if type(key) is str and value is not None)
            elif inner.fault or inner.parts is None or inner.parts or not _is_code(part):
                unnamed[id(part)] = part
        return met, unnamed, keys

    def _is_sent_whole(self, kind: type) -> bool:
        visit = self._visits[id(kind)]
        return bool(visit.parts) and not visit.fault


def _is_code(obj: object) -> bool:
    return anatomy.is_a(obj, (type, types.FunctionType, types.BuiltinFunctionType))


def _is_notable(value: Any) -> bool:
    return type(value) not in _WRAPPING or type(value) is types.CellType or bool(value)


def _search(starts: list[Part], wanted: dict[int, Any]) -> dict[int, PathStep]:
    found: dict[int, PathStep] = {}
    level, seen = starts, set[int]()
    for _ in range(_SEARCH_DEPTH):
        following = []
        for step, value in level:
            if id(value) in seen or len(seen) > _SEARCH_SIZE or anatomy.is_a(value, (type, types.ModuleType)):
                continue
            seen.add(id(value))
            for onward, part in itertools.islice(
                itertools.chain(anatomy.attributes(value), anatomy.items(value)), _SEARCH_SIZE
            ):
                if id(part) in wanted:
                    found.setdefault(id(part), step.then(onward))
                elif type(part) not in anatomy.ATOMS:
                    following.append((step.then(onward), part))
        if len(found) == len(wanted):
            break
        level = following
    return found
