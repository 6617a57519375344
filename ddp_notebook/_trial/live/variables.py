"""Which of the notebook's variables a live rank needs for a cell. Of the two sides, the later binding counts."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from ddp_notebook._payload import fingerprints
from ddp_notebook._payload.fingerprints import Fingerprint
from ddp_notebook._payload.outbound import Packed
from ddp_notebook._payload.reuse import OnRank
from ddp_notebook._payload.targets import FILLED_IN
from ddp_notebook._protocol.cells import CellDone, VariableChanges


class _Version(NamedTuple):
    name: str
    reference: Callable[[], object]
    fingerprint: Fingerprint | None

    def is_of(self, value: object) -> bool:
        return self.reference() is value and (value is not None or type(self.reference) is not weakref.ref)


class Namespace:
    """The notebook's variables as one cell finds them. Each is read once, however many ranks there are."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables = variables
        self._fingerprints: dict[int, tuple[object, Fingerprint]] = {}

    @functools.cached_property
    def names_by_id(self) -> dict[int, str]:
        return {id(value): name for name, value in reversed(list(self.variables.items()))}

    def fingerprint(self, value: object) -> Fingerprint:
        if id(value) not in self._fingerprints:
            self._fingerprints[id(value)] = value, fingerprints.of(value)
        return self._fingerprints[id(value)][1]

    def version(self, name: str) -> _Version:
        value = self.variables[name]
        with contextlib.suppress(TypeError):
            return _Version(name, weakref.ref(value), self.fingerprint(value))
        return _Version(name, lambda: value, self.fingerprint(value))


class RankVariables:
    """What one live rank has, as far as the kernel must know."""

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()
        self.own: set[str] = set()  # those that it has assigned itself
        self.classes: list[type | None] = []
        self._watched: set[str] = set()  # it may use these in any cell: they were sent, or a function reads them
        self._versions: dict[str, _Version] = {}  # the notebook's, when the rank last got or set the name
        self._objects: dict[int, _Version] = {}  # that it was sent, by token

    def watch(self, names: Iterable[str]) -> None:
        self._watched.update(names)

    def forget(self, bound: Iterable[str], changed: Iterable[str]) -> None:
        """They count as bound anew, even if to the same object; and as changed, if too large to be read whole."""
        for name in bound:
            self._versions.pop(name, None)
        for name in self._versions.keys() & changed:
            if not ((version := self._versions[name]).fingerprint and version.fingerprint.is_small_data):
                self._versions[name] = version._replace(fingerprint=None)

    def settle(self, names: Iterable[str], notebook: Namespace) -> None:
        """The rank needs nothing more of these, until the notebook changes them again."""
        for name in names:
            self._versions.pop(name, None)
            if name in notebook.variables:
                self._versions[name] = notebook.version(name)

    def changes(self, notebook: Namespace, wanted: Collection[str]) -> VariableChanges:
        bound, updated, diverged, has = list[str](), list[str](), list[str](), set(self.names)
        for name in sorted(self._watched.union(wanted).intersection(notebook.variables).difference(FILLED_IN)):
            value, version = notebook.variables[name], self._versions.get(name)
            if not version or not version.is_of(value) or (name in wanted and name not in has):
                bound.append(name)
            elif name in has and (now := notebook.fingerprint(value)) != version.fingerprint:
                (updated if now.is_small_data else diverged).append(name)
        # What is sent may hold an object that the rank got as a part of another, and will not get again.
        for _, version, now in self._changed_objects(notebook) if bound or updated else ():
            diverged += [version.name] * (version.name not in has and not now.is_small_data)
        return VariableChanges(tuple(bound), tuple(updated), tuple(diverged))

    def on_rank(self, notebook: Namespace) -> OnRank:
        for token, _, now in self._changed_objects(notebook):
            if now.is_small_data:
                del self._objects[token]
        living = ((version.reference(), token) for token, version in self._objects.items())
        tokens = {id(obj): token for obj, token in living if obj is not None}
        return OnRank(frozenset(self.names), tokens, notebook.variables)

    def receive(self, packed: Packed, first_token: int, changes: VariableChanges, notebook: Namespace) -> None:
        sent = {*changes.bound, *changes.updated, *set(packed.contents.names_read).difference(self.names)}
        self.classes += packed.classes
        self.own -= sent.difference(changes.updated)
        self.watch(sent)
        self.settle(sent, notebook)
        for token, version, now in self._changed_objects(notebook):  # each has been told of
            self._objects[token] = version._replace(fingerprint=now)
        for token, obj in enumerate(packed.tracked, first_token):
            with contextlib.suppress(TypeError):
                name = notebook.names_by_id.get(id(obj), "")
                self._objects[token] = _Version(name, weakref.ref(obj), notebook.fingerprint(obj) if name else None)

    def hear(self, done: CellDone, notebook: Namespace) -> None:
        self.names = done.names
        self.own = self.own.union(done.assigned).intersection(done.names)
        self.settle(done.assigned, notebook)
        for token in done.dropped:
            self._objects.pop(token, None)

    def _changed_objects(self, notebook: Namespace) -> list[tuple[int, _Version, Fingerprint]]:
        named = ((token, each, each.reference()) for token, each in self._objects.items() if each.name)
        found = ((token, each, notebook.fingerprint(obj)) for token, each, obj in named if obj is not None)
        return [(token, each, now) for token, each, now in found if now != each.fingerprint]
