"""Faults that one rank can suspect by itself, and that what it does later may clear."""

from typing import Literal

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry
from ddp_notebook._diagnose.state.history import MAX_KEPT, History
from ddp_notebook._findings import Finding, Location
from ddp_notebook._protocol.events import Event

Sign = Literal[
    "idle optimizer",
    "outdated optimizer",
    "unheld",
    "uncleared",
    "unmatched",
    "unfilled",
    "unread",
    "untied",
    "ungathered",
    "aliased",
    "gaps",
    "unawaited",
    "leaked",
    "synced",
]


class Suspected(Event, tag="Suspected", frozen=True):
    """It replaces the rank's earlier one of this sign and number. With no `names`, it clears that."""

    sign: Sign
    number: int
    names: tuple[str, ...] = ()  # the first few
    count: int = 0
    sites: tuple[int, ...] = ()
    others: tuple[str, ...] = ()  # what they are held against

    @property
    def listing(self) -> str:
        shown = self.names[:4]
        return ", ".join(shown) + (f" and {self.count - len(shown):,} more" if self.count > len(shown) else "")


class Suspicion(Fault):
    hears = (Suspected,)
    kind: str
    signs: tuple[Sign, ...]

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._standing: dict[tuple[Sign, int], dict[int, Suspected]] = {}

    def hear(self, rank: int, event: Suspected) -> None:
        key = event.sign, event.number
        if event.sign not in self.signs or (key not in self._standing and len(self._standing) >= MAX_KEPT):
            return
        if event.names:
            self._standing.setdefault(key, {})[rank] = event
        elif rank in self._standing.get(key, ()):
            del self._standing[key][rank]
            if not self._standing[key]:
                del self._standing[key]

    def find(self, inquiry: Inquiry) -> list[Finding]:
        found = {}
        for (sign, _), by_rank in self._standing.items():
            rank, event = min(by_rank.items())
            if sign not in found and self.holds(event, list(by_rank)):
                stacks = [self.history.ranks[rank].at(site) for site in event.sites]
                severity, message, fix = self.word(event, next(filter(None, stacks), ()))
                ranks = tuple(sorted(by_rank))
                found[sign] = Finding(self.kind, severity, message, fix, (), ranks, wording.locations(stacks))
        return list(found.values())

    def holds(self, event: Suspected, ranks: list[int]) -> bool:
        return True

    def word(self, event: Suspected, frames: tuple[Location, ...]) -> tuple[Literal["error", "warning"], str, str]:
        raise NotImplementedError
