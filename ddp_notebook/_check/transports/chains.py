"""Reads a chain of objects that is too deep: where it starts to repeat, and what else is part of it."""

import collections
from typing import Any

from ddp_notebook._check.objects import anatomy
from ddp_notebook._check.survey import Visit

_RAREST_LINK = 20  # a shape is a link if it makes up one part in this many of the chain
_MOST_KEYS = 64

Shape = tuple[type, frozenset[Any]]


def _shape(obj: Any) -> Shape:
    is_record = type(obj) is dict and len(obj) <= _MOST_KEYS
    return type(obj), frozenset(key for key in (obj if is_record else anatomy.namespace(obj)) if type(key) is str)


def _links(chain: list[Visit]) -> set[Shape]:
    counts = collections.Counter(_shape(visit.obj) for visit in chain)
    common = {shape for shape, count in counts.items() if count * _RAREST_LINK >= len(chain)} or set(counts)
    return {shape for shape in common if shape[0] not in anatomy.CONTAINERS} or common


def head(chain: list[Visit]) -> int:
    links = _links(chain)
    return next(position for position, visit in enumerate(chain) if _shape(visit.obj) in links)


def _reachable_links(chain: list[Visit]) -> list[Any]:
    """The links that can be reached from the head. Any other way into them is just as deep."""
    links, start = _links(chain), head(chain)
    seen = {id(visit.obj) for visit in chain[:start]}
    found, pending = [], [visit.obj for visit in chain[start:]]
    while pending:
        obj = pending.pop()
        if id(obj) in seen or type(obj) in anatomy.ATOMS:
            continue
        seen.add(id(obj))
        if is_link := _shape(obj) in links:
            found.append(obj)
        if is_link or type(obj) in anatomy.CONTAINERS:
            pending += [*anatomy.contents(obj), *(value for _, value in anatomy.attributes(obj))]
    return [obj for obj in found if obj is not chain[start].obj]


def cut(chain: list[Visit], visits: dict[int, Visit]) -> None:
    """Swap out every link but the head, with nothing beneath it."""
    for obj in _reachable_links(chain):
        visit = visits.setdefault(id(obj), Visit(obj))
        visit.swapped, visit.parts = True, ()
