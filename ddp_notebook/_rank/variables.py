"""A live rank's variables: those that it has set itself, and those that it has from the notebook."""

import builtins
import contextlib
import gc
import os
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from ddp_notebook._code import cells, sources
from ddp_notebook._payload import lending
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.cells import Order

_REDEFINED = "__ddp_notebook_class__"
_ABSENT = object()


class Variables:
    def __init__(self, rank: int, size: int) -> None:
        self._all = lending.variables()
        self._all.update(rank=rank, local_rank=int(os.environ["LOCAL_RANK"]), world_size=size)
        self._borrowed: dict[str, object] = {}
        self._codes: dict[tuple[str, str], tuple[CodeType, CodeType]] = {}
        self._files: set[str] = set()
        setattr(builtins, _REDEFINED, self._on_class)

    def names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Its own, and the borrowed ones."""
        self._borrowed = {name: obj for name, obj in self._borrowed.items() if self._all.get(name, _ABSENT) is obj}
        own = (name for name in list(self._all) if type(name) is str and not name.startswith("__"))
        return tuple(name for name in own if name not in self._borrowed), tuple(self._borrowed)

    @contextlib.contextmanager
    def borrowing(self, sent_from: Mapping[str, tuple[str, str]]) -> Iterator[None]:
        sources.adopt_cells({file: cell for file, cell in sent_from.items() if file not in self._files})
        before = dict(self._all)
        try:
            yield
        finally:
            for name, value in list(self._all.items()):
                if before.get(name, _ABSENT) is not value and not name.startswith("__"):
                    self._borrowed[name] = value
                    _adopt(before.get(name), value)

    def run(self, order: Order) -> Any:
        """The value of the cell's last expression."""
        source = order.text.partition("\n")[2] if order.has_a_magic else order.text
        if (key := (order.name, order.text)) not in self._codes:
            file = f"{order.name} #{len(self._files)}" if order.name in self._files else order.name
            self._files.add(file)
            sources.adopt_cells({file: key})
            self._codes[key] = cells.compiled("\n" * order.has_a_magic + source, file, _REDEFINED)
        statements, expression = self._codes[key]
        exec(statements, self._all)
        for name in cells.names(source).own:  # it may have been set to the very number that it was
            self._borrowed.pop(name, None)
        value = eval(expression, self._all)
        return None if source.rstrip().endswith(";") else value

    def _on_class(self, new: Any) -> Any:
        _adopt(self._all.get(getattr(new, "__name__", "")), new)
        return new


def _adopt(old: Any, new: Any) -> None:
    """The instances and subclasses of a class take on its new definition."""
    if not (issubclass(type(old), type) and issubclass(type(new), type)) or old is new or old in new.__mro__:
        return
    if (old.__module__, old.__qualname__) != (new.__module__, new.__qualname__) or hasattr(old, "_member_map_"):
        return
    try:
        for subclass in type.__subclasses__(old):
            subclass.__bases__ = tuple(new if base is old else base for base in subclass.__bases__)
        for instance in gc.get_referrers(old):
            if type(instance) is old:
                object.__setattr__(instance, "__class__", new)
    except TypeError:
        outbox.note(f"The objects of {new.__name__} keep its old definition, since its slots or bases have changed.")
