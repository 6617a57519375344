"""The one module that a fix cell writes, for definitions that another process has to import."""

import dataclasses
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.mending import helpers

_ORDER = ("import", "value", "definition", "sent")


@dataclass(frozen=True)
class ModuleEntry:
    """What binds one name. A "sent" global or class attribute, named by `text`, travels with the code that uses it."""

    kind: Literal["import", "value", "definition", "sent"]
    text: str
    needs: tuple[str, ...] = ()
    after: tuple[str, ...] = ()  # those of `needs` that it uses as it is defined
    live: str = ""  # in the notebook, the object that takes the place of this copy


@dataclass
class Module:
    """It only grows. Of its entries, a cell writes those that its patches need."""

    name: str
    entries: dict[str, ModuleEntry] = field(default_factory=dict)
    moved: dict[object, str] = field(default_factory=dict)  # by id, which is the same in each of the check's children

    def copy(self) -> "Module":
        return dataclasses.replace(self, entries=dict(self.entries), moved=dict(self.moved))

    def bind(self, name: str, entry: ModuleEntry) -> str:
        if self.entries.setdefault(name, entry).text != entry.text:
            raise Cannot(f"Two of the definitions that must move mean different things by {name}.")
        return name

    def reserve(self, key: object, wish: str, taken: Collection[str] = ()) -> str:
        name = self.moved[key] = free(wish, {*taken, *self.entries, *self.moved.values()})
        return name

    def select(self, names: Iterable[str]) -> dict[str, ModuleEntry]:
        """These entries and all that they need, in an order in which they can run."""
        needed, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in needed:
                needed.add(name)
                pending += self.entries[name].needs
        chosen: dict[str, ModuleEntry] = {}

        def take(name: str) -> None:
            if name in needed:
                needed.remove(name)
                for earlier in self.entries[name].after:
                    take(earlier)
                chosen[name] = self.entries[name]

        for name in sorted(self.entries, key=lambda name: _ORDER.index(self.entries[name].kind)):
            take(name)
        return chosen


def text(entries: dict[str, ModuleEntry]) -> str:
    def of(kind: str) -> list[str]:
        return [entry.text for entry in entries.values() if entry.kind == kind]

    head = sorted(set(of("import")), key=lambda line: ("__future__" not in line, line.startswith("from"), line))
    blocks = ["\n\n".join(filter(None, ["\n".join(head), "\n".join(of("value"))])), *of("definition")]
    if uses := {name: sent for name in entries if (sent := _sent_with(name, entries))}:
        blocks += [helpers.SOURCES["_receive_globals"], helpers.SOURCES["_send_globals_along"]]
        blocks.append(f"_send_globals_along({uses!r})")
    return "\n\n\n".join(filter(None, blocks)) + "\n"


def _sent_with(name: str, entries: dict[str, ModuleEntry]) -> list[str]:
    """The globals that a definition uses. One that is a definition brings its own."""
    sent: dict[str, None] = {}
    reached = [name]
    for each in reached:
        needed = {key: entries[key] for key in entries[each].needs}
        sent |= {entry.text: None for entry in needed.values() if entry.kind == "sent"}
        reached += [key for key in needed if key not in sent and key not in reached]
    return list(sent)


def free(wish: str, taken: Collection[str]) -> str:
    name, number = wish, 1
    while name in taken:
        number += 1
        name = f"{wish}_{number}"
    return name
