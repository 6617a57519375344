"""All that the ranks have said that still matters. It does not grow with the length of a run."""

import collections
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field

from ddp_notebook import _events as events
from ddp_notebook._diagnose.ledger import Ledger
from ddp_notebook._diagnose.replicas import Replicas
from ddp_notebook._diagnose.timings import Timings
from ddp_notebook._events import Meeting
from ddp_notebook._findings import Finding, Location

_RECENT_CALLS = 12
_MAX_KEPT = 64  # of each sort of thing that a program could make without end


@dataclass
class RankHistory:
    device: str = ""  # empty until the user's code starts
    sites: dict[int, tuple[Location, ...]] = field(default_factory=dict)
    beat: events.Beat = field(default_factory=lambda: events.Beat(0))
    steady_beats: int = 0  # in a row, with no collective entered in between
    calls: int = 0
    recent: collections.deque[events.Called] = field(default_factory=lambda: collections.deque(maxlen=_RECENT_CALLS))
    threads: tuple[events.Thread, ...] | None = None
    workers: tuple[events.Thread, ...] | None = None
    raised: list[events.Raised] = field(default_factory=list)
    failed_as: int = 0  # its place in the order in which failures were heard of
    returned: events.Returned | None = None
    exited: events.Exited | None = None
    interrupted: bool = False
    debugging: bool = False
    unused: dict[Meeting, events.Unused] = field(default_factory=dict)
    ready_twice: events.ReadyTwice | None = None
    non_finite: list[events.NonFinite] = field(default_factory=list)
    epochs: list[events.Epoch] = field(default_factory=list)
    found: list[Finding] = field(default_factory=list)
    profile: events.Profiled | None = None
    timings: Timings = field(default_factory=Timings)

    @property
    def failure(self) -> events.Failure | None:
        """The exception that ended the user's code."""
        return next((entry.failure for entry in self.raised if entry.phase in ("load", "run", "return")), None)

    @property
    def has_left(self) -> bool:
        """It ended well, and will join no more collectives."""
        return self.exited is not None and self.exited.code == 0 and not self.interrupted

    @property
    def has_died(self) -> bool:
        """It ended badly with no exception to show, and not because it was told to."""
        return self.exited is not None and self.exited.code != 0 and not self.interrupted and self.failure is None

    def at(self, site: int) -> tuple[Location, ...]:
        """The user's frames at `site`, innermost first."""
        return self.sites.get(site, ())[::-1]


class History:
    def __init__(self, size: int) -> None:
        self.ranks = [RankHistory() for _ in range(size)]
        self.ledger = Ledger(self._frames)
        self.replicas = Replicas()
        self.wrapped: dict[Meeting, dict[int, events.Wrapped]] = {}
        self.notes: dict[str, None] = {}
        self.is_frozen = False
        self._failures = 0

    def freeze(self) -> None:
        """Call it before stopping the ranks. What they do from then on is our doing, and no evidence."""
        self.is_frozen = True
        for record in self.ranks:
            record.interrupted |= record.exited is None and record.failure is None

    def add(self, rank: int, event: events.Event) -> None:
        record = self.ranks[rank]
        match event:
            case events.Called() | events.Beat() | events.Stacks() | events.Unused() if self.is_frozen:
                pass
            case events.Called():
                record.calls, record.steady_beats = record.calls + 1, 0
                record.recent.append(event)
                self.ledger.enter(rank, event)
            case events.Weights() | events.Tracked():
                self.replicas.add(rank, event)
            case events.Stepped():
                record.timings.add(event)
            case events.Beat():
                record.steady_beats = record.steady_beats + 1 if event.blocked == record.beat.blocked else 1
                record.beat = event
            case events.Site():
                record.sites[event.id] = event.frames
            case events.Stacks(of_workers=True):
                record.workers = event.threads
            case events.Stacks():
                record.threads = event.threads
            case events.Unused():
                record.unused[event.model] = event
            case events.Wrapped():
                self._add_model(rank, event)
            case events.Note():
                self.notes[event.text] = None
            case _:
                self._add_rare(record, event)

    def _add_rare(self, record: RankHistory, event: events.Event) -> None:
        match event:
            case events.Started():
                record.device = event.device
            case events.Raised() if len(record.raised) < _MAX_KEPT or event.phase != "thread":
                if not record.interrupted or event.phase == "cleanup":
                    record.raised.append(event)
                    self._note_failure(record, event.phase == "run")
            case events.Exited():
                record.exited, record.debugging = event, False
                self._note_failure(record, record.has_died)
            case events.Returned():
                record.returned = event
            case events.Interrupted():
                record.interrupted = record.failure is None
            case events.Debugging():
                record.debugging = event.active
            case events.ReadyTwice():
                record.ready_twice = event
            case events.NonFinite() if len(record.non_finite) < _MAX_KEPT:
                record.non_finite.append(event)
            case events.Epoch() if len(record.epochs) < _MAX_KEPT:
                record.epochs.append(event)
            case events.Found():
                record.found.append(event.finding)
            case events.Profiled():
                record.profile = event

    def _note_failure(self, record: RankHistory, has_failed: bool) -> None:
        if has_failed and not record.failed_as:
            self._failures = record.failed_as = self._failures + 1

    def _add_model(self, rank: int, event: events.Wrapped) -> None:
        by_rank = self.wrapped.setdefault(event.model, {})
        by_rank[rank] = event
        if len(by_rank) == len(events.members(event.model[0])) and len({e.slots for e in by_rank.values()}) == 1:
            del self.wrapped[event.model]

    def _frames(self, rank: int, site: int) -> tuple[Location, ...]:
        return self.ranks[rank].at(site)

    def found(self) -> list[Finding]:
        """The findings that ranks made themselves, each once."""
        ranks: dict[Finding, list[int]] = {}
        for record in self.ranks:
            for finding in record.found:
                ranks.setdefault(dataclasses.replace(finding, ranks=()), []).extend(finding.ranks)
        return [dataclasses.replace(finding, ranks=tuple(these)) for finding, these in ranks.items()]

    def failed_in_setup(self) -> bool:
        """Whether a rank's last collective before it failed was one of DDP's constructor."""
        return any(r.recent and r.recent[-1].origin == "setup" for r in self.ranks if r.failure or r.has_died)

    def in_order_of_failure(self, ranks: Iterable[int]) -> list[int]:
        """Earliest first: by collectives entered, which needs no clock, and then by when we heard."""
        return sorted(ranks, key=lambda rank: (self.ranks[rank].calls, self.ranks[rank].failed_as))
