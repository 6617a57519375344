"""What one live rank has, as far as the kernel must know to send it only what it lacks."""

import contextlib
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from ddp_notebook._payload.lending import Terms
from ddp_notebook._payload.outbound import Packed
from ddp_notebook._protocol.cells import Rested


class Holdings:
    def __init__(self) -> None:
        self.own: tuple[str, ...] = ()
        self.classes: list[type | None] = []
        self._sent: dict[str, Callable[[], object]] = {}
        self._awaited: set[str] = set()  # names that a cell has read, and that the notebook did not have
        self._tokens: dict[int, weakref.ref[Any]] = {}

    @property
    def names(self) -> list[str]:
        return [*self.own, *self._sent]

    def lacks(self, notebook: dict[str, Any], wanted: Collection[str], *, is_new: bool) -> frozenset[str]:
        """Also what the notebook has rebound, since a function in the rank may read it.

        A new cell gets its packages again, with whichever of their modules it names.
        """
        self._awaited = self._awaited.union(wanted).difference(self.own, self._sent)
        again = (name for name in wanted if is_new and name in self._sent and _is_package(notebook.get(name)))
        rebound = (name for name in self._sent if name in notebook and not self._has(name, notebook))
        return frozenset((*(name for name in self._awaited if name in notebook), *rebound, *again))

    def give_up_on(self, names: Iterable[str], notebook: dict[str, Any]) -> None:
        """Until the notebook binds them anew, or a cell reads one that the rank lacks."""
        for name in names:
            self._awaited.discard(name)
            if name in self._sent:
                self._sent[name] = _reference(notebook[name])

    def terms(self, notebook: dict[str, Any]) -> Terms:
        current = (name for name in self._sent if self._has(name, notebook))
        living = ((reference(), token) for token, reference in self._tokens.items())
        return Terms(notebook, frozenset((*self.own, *current)), {id(obj): t for obj, t in living if obj is not None})

    def receive(self, packed: Packed, first_token: int, names: Iterable[str], notebook: dict[str, Any]) -> None:
        self.classes += packed.classes
        for name in (*names, *packed.contents.lent_names):
            if name in notebook:
                self._sent[name] = _reference(notebook[name])
        for token, obj in enumerate(packed.lent, first_token):
            with contextlib.suppress(TypeError):
                self._tokens[token] = weakref.ref(obj)

    def hear(self, rested: Rested) -> None:
        self.own = rested.own
        self._sent = {name: self._sent[name] for name in rested.borrowed if name in self._sent}
        for token in rested.dropped:
            self._tokens.pop(token, None)

    def _has(self, name: str, notebook: dict[str, Any]) -> bool:
        reference = self._sent[name]
        return reference() is notebook.get(name) and (reference() is not None or type(reference) is not weakref.ref)


def _reference(obj: object) -> Callable[[], object]:
    try:
        return weakref.ref(obj)
    except TypeError:
        return lambda: obj


def _is_package(obj: object) -> bool:
    return type(obj) is types.ModuleType and "__path__" in vars(obj)
