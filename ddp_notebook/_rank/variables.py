"""A live rank's variables: cells run among them, and the notebook's changes reach them."""

import builtins
import contextlib
import os
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

import torch

from ddp_notebook._code import cells, sources
from ddp_notebook._findings import a
from ddp_notebook._payload import fingerprints, reuse
from ddp_notebook._payload.fingerprints import Fingerprint
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.cells import CellCommand
from ddp_notebook._protocol.events import Note
from ddp_notebook._rank import reloading, wrappers

_REDEFINED = "__ddp_notebook_class__"


class Variables:
    def __init__(self, rank: int, size: int) -> None:
        self._all = reuse.variables()
        self._all.update(rank=rank, local_rank=int(os.environ["LOCAL_RANK"]), world_size=size)
        self._as_received: dict[str, Fingerprint] = {}  # of those that it has not assigned since
        self._ids: dict[str, int] = {}  # and not the objects, which a cell may want to free
        self._codes: dict[tuple[str, str], tuple[CodeType, CodeType]] = {}
        self._files: set[str] = set()
        setattr(builtins, _REDEFINED, self._on_class)

    def take_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """All of them, and those that were assigned since the last call."""
        before, self._ids = self._ids, self._identities()
        assigned = tuple(name for name, identity in self._ids.items() if before.get(name) != identity)
        for name in assigned:
            self._as_received.pop(name, None)
        return tuple(self._ids), assigned

    def reload(self, modules: Mapping[str, str]) -> None:
        for name, text in modules.items():
            reloading.reload(name, text)
            self._ids = self._identities()  # a name that has passed to a reloaded class was not assigned by the cell

    @contextlib.contextmanager
    def receiving(self, command: CellCommand) -> Iterator[dict[str, Any]]:
        """Yields a dict for the notebook's values. Loading them may define classes, and what functions read."""
        sources.adopt_cells({file: cell for file, cell in command.cells.items() if file not in self._files})
        changes, arrived, before = command.changes, dict[str, Any](), self._identities()
        had = {name: fingerprints.of(self._all[name]) for name in (*changes.bound, *changes.updated) if name in before}
        try:
            yield arrived
            for name, new in arrived.items():
                if name in had:
                    self._replace(name, new, had[name], is_update=name in changes.updated)
                else:
                    self._all[name] = new
        finally:
            self._ids = self._identities()
            self._as_received |= {name: fingerprints.of(self._all[name]) for name in self._ids.keys() - before.keys()}

    def run(self, command: CellCommand) -> Any:
        """The value of the cell's last expression."""
        for name in command.changes.diverged:
            _tell_of_divergence(name, is_module=type(self._all.get(name)) is ModuleType)
        source = command.text.partition("\n")[2] if command.has_a_magic else command.text
        if (key := (command.name, command.text)) not in self._codes:
            file = f"{command.name} #{len(self._files)}" if command.name in self._files else command.name
            self._files.add(file)
            sources.adopt_cells({file: key})
            self._codes[key] = cells.compiled("\n" * command.has_a_magic + source, file, _REDEFINED)
        statements, expression = self._codes[key]
        exec(statements, self._all)
        for name in cells.names(source).own:  # it may have been set to the very number that it was
            self._ids.pop(name, None)
        value = eval(expression, self._all)
        return None if source.rstrip().endswith(";") else value

    def _replace(self, name: str, new: Any, had: Fingerprint, *, is_update: bool) -> None:
        old, now = self._all[name], fingerprints.of(new)
        is_own = had != self._as_received.get(name)
        if is_update and now == self._as_received.get(name) and old is not new:
            return  # only a cache was filled, which its hook has left behind
        if is_update and is_own and (had.has_arrays or not had.is_small_data) and old is not new:
            _tell_of_divergence(name)  # what they have may have been trained
            return
        if is_update and name in self._as_received and _update(old, new) and fingerprints.of(old) == now:
            new = old
        self._all[name], self._as_received[name] = new, now
        reloading.adopt(old, new)
        is_lost, holders = is_own and had != now, wrappers.holders(old, new, self._all)
        if is_lost or holders:
            kind = f", {a(type(old).__name__)}" if type(old).__name__ != type(new).__name__ else ""
            said = f"The notebook's {'changed' if is_update else 'new'} {name} replaced the ranks' own{kind}."
            outbox.post(Note(said + f" The old one is still in: {', '.join(holders)}." * bool(holders)))

    def _identities(self) -> dict[str, int]:
        pairs = list(self._all.items())
        return {name: id(value) for name, value in pairs if type(name) is str and not name.startswith("__")}

    def _on_class(self, new: Any) -> Any:
        reloading.adopt(self._all.get(getattr(new, "__name__", "")), new)
        return new


def _update(old: Any, new: Any) -> bool:
    """In place, as it was changed in the notebook, so that whatever holds it sees the change too."""
    if type(old) is not type(new) or old is new or isinstance(old, type):
        return False
    try:
        if isinstance(old, (dict, set)):
            old.clear()
            old.update(new)
        elif isinstance(old, list):
            old[:] = new
        elif isinstance(old, torch.Tensor) or hasattr(type(old), "__array_interface__"):
            old[...] = new
        if type(old).__dictoffset__:
            vars(old).clear()
            vars(old).update(vars(new))
    except Exception:  # the user's methods ran, or its shape has changed
        return False
    return True


def _tell_of_divergence(name: str, *, is_module: bool = False) -> None:
    way = f"bind it anew in the notebook: {name} = copy.deepcopy({name})"
    outbox.post(
        Note(
            f"The notebook's {name} was changed in place, and now differs from the ranks', which they keep. "
            + ("To change theirs, run the same line in a %%ddp cell." if is_module else f"To replace theirs, {way}")
        )
    )
