"""A reduce value that can be used more than once, so that the user's hook runs only once."""

import itertools
from typing import Any

from ddp_notebook._check.objects import anatomy

_MOST_EXTRA_ITEMS = 1_000_000  # that a reduce value may yield beyond what its object holds
_ITERATORS = (3, 4)  # the positions of list items and dictionary items


class Endless(Exception):
    pass


class ReduceValue:
    """It takes malformed values as they are: rejecting them is the real pickler's job."""

    __slots__ = ("_items", "_value", "early", "parts")

    def __init__(self, obj: object, value: Any) -> None:
        self._value = value
        self._items: dict[int, list[Any]] = {}
        self.parts: list[Any] = []
        self.early = 0  # how many of the parts must be written before the object can exist
        if not isinstance(value, tuple) or len(value) < 2 or not isinstance(value[1], tuple):
            return
        self.parts = [value[0], *value[1], *value[2:3], *value[5:6]]
        self.early = 1 + len(value[1])
        for position in _ITERATORS:
            if position < len(value) and hasattr(type(value[position]), "__next__"):
                most = _MOST_EXTRA_ITEMS + sum(map(len, anatomy.columns(obj)))
                items = self._items[position] = list(itertools.islice(value[position], most + 1))
                if len(items) > most:
                    raise Endless
                pairs = position == _ITERATORS[1] and all(type(item) is tuple for item in items)
                self.parts += itertools.chain.from_iterable(items) if pairs else items

    def value(self) -> Any:
        if not self._items:
            return self._value
        return tuple(iter(self._items[n]) if n in self._items else part for n, part in enumerate(self._value))

    def shape(self) -> tuple[Any, ...]:
        """Equal for reductions that load by the same instructions."""
        return id(self._value[0]), *(bool(self._items.get(n, part is not None)) for n, part in enumerate(self._value))

    def sets_state_with(self, function: object) -> bool:
        return len(self._value) == 6 and self._value[5] is function
