"""Clears the bulk of a large container at C speed: plain values need no round trip."""

import collections
import copyreg
import gc
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ddp_notebook._check.objects import anatomy
from ddp_notebook._check.survey import Visit

LARGE = 64
SIFTED = anatomy.CONTAINERS | {collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter}
_CHUNKS = (4096, 256, 16)  # a chunk that does not clear is split into chunks of the next size
_DEEPEST = 16  # levels; what is deeper may be a cycle, or too deep for the transport
_HOOKS = frozenset(
    f"__{name}__"
    for name in "reduce reduce_ex getstate setstate getnewargs getnewargs_ex new getattr getattribute deepcopy".split()  # noqa: SIM905
)


class BulkFilter:
    def __init__(
        self,
        visits: Mapping[int, Visit],
        atoms: frozenset[type],
        containers: frozenset[type],
        takes_class: Callable[[type], bool],
    ) -> None:
        self._visits, self._atoms, self._takes_class = visits, atoms, takes_class
        self._plain = dict.fromkeys(containers, True)
        self._cleared: dict[int, Any] = {}  # classes, and plain objects that many others share

    def kept(self, container: Any) -> list[int]:
        """The positions in `container` that need a closer look."""
        columns = anatomy.columns(container)
        # A key that points back at its holder may be hashed before it is complete, so it has to travel.
        hashed = isinstance(container, (dict, set, frozenset))
        found: set[int] = set()
        for number, column in enumerate(columns):
            self._sift(column, range(len(column)), 0, not hashed or number == 1, found)
        return sorted(found)

    def _sift(self, column: Sequence[Any], span: range, tier: int, may_point_back: bool, found: set[int]) -> None:
        if tier == len(_CHUNKS):
            found.update(position for position in span if type(column[position]) not in self._atoms)
            return
        for start in span[:: _CHUNKS[tier]]:
            stop = min(start + _CHUNKS[tier], span.stop)
            if not self._clears(column[start:stop], may_point_back):
                self._sift(column, range(start, stop), tier + 1, may_point_back, found)

    def _clears(self, level: Sequence[Any], may_point_back: bool) -> bool:
        shared: dict[int, Any] = {}
        for _ in range(_DEEPEST):
            kinds = set(map(type, level))
            holders = kinds - self._atoms
            if not holders:
                self._cleared.update(shared)
                return True
            if len(holders) < len(kinds):
                level = [item for item in level if type(item) in holders]
            distinct = dict(zip(map(id, level), level, strict=True))
            known = distinct.keys() & self._cleared.keys()
            if may_point_back:
                known |= {key for key in distinct.keys() & self._visits.keys() if self._is_holder(self._visits[key])}
            if known:
                for key in known:
                    del distinct[key]
                holders = set(map(type, distinct.values()))
            if not all(map(self._is_plain, holders)):
                return False
            if len(distinct) * 2 <= len(level):
                shared.update(distinct)
            level = gc.get_referents(*distinct.values())
        return False

    @staticmethod
    def _is_holder(visit: Visit) -> bool:
        # Culprits and tensors keep all their references, for their counts and their paths.
        return visit.fault is None and not anatomy.is_from(visit.obj, "torch", "Tensor")

    def _is_plain(self, kind: type) -> bool:
        if kind not in self._plain:
            self._plain[kind] = _is_record(kind) and self._takes_class(kind)
            if self._plain[kind]:
                self._cleared[id(kind)] = kind  # instances refer to their class
        return self._plain[kind]


def integers_in(container: Any, visits: Mapping[int, Visit]) -> Iterator[int]:
    """Also those in the plain items that were cleared in bulk, and so have no visit."""
    level = [container]
    for _ in range(_DEEPEST):
        if not (parts := gc.get_referents(*level)):
            return
        yield from (part for part in parts if type(part) is int)
        holders = (part for part in parts if type(part) not in anatomy.ATOMS and not isinstance(part, type))
        level = list({id(part): part for part in holders if id(part) not in visits}.values())


def _is_record(kind: type) -> bool:
    """Whether instances are just their attributes, copied without running any code of their class."""
    if kind is types.SimpleNamespace:
        return True
    if kind in copyreg.dispatch_table:
        return False
    for base in kind.__mro__[:-1]:
        names = vars(base).keys()
        if base is tuple and "_fields" in dir(kind):
            continue
        if "_field_defaults" in names and tuple in base.__bases__:  # made by namedtuple, as are these two hooks
            names = names - {"__new__", "__getnewargs__"}  # type: ignore[assignment]
        elif not base.__flags__ & anatomy.HEAP_TYPE or ("__slots__" not in names and _adds_native_fields(base)):
            return False
        if names & _HOOKS or ("__setattr__" in names and anatomy.lookup(kind, "__slots__")):
            return False
    return True


def _adds_native_fields(kind: type) -> bool:
    pointers = 2 * tuple.__itemsize__  # a class statement adds at most __dict__ and __weakref__
    return kind.__basicsize__ > (kind.__base__ or object).__basicsize__ + pointers
