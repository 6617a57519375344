"""All that the ranks have said that still matters. It does not grow with the length of a run."""

import collections
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from ddp_notebook._diagnose.state.ledger import Ledger
from ddp_notebook._diagnose.state.life import Life
from ddp_notebook._diagnose.state.pace import Pace
from ddp_notebook._diagnose.state.timings import Timings
from ddp_notebook._findings import Finding, Location
from ddp_notebook._protocol import events
from ddp_notebook._protocol.channels import CallId, Channel

_RECENT_CALLS = 12
_QUEUED = 256
MAX_KEPT = 64  # of each sort of thing that a program could make without end


@dataclass(frozen=True)
class Asked:
    """What the caller of a trial gave, as far as a diagnosis depends on it."""

    steps: int | None = None
    is_script: bool = False
    torch_seed: int | None = None  # that every rank started from
    is_callers_seed: bool = False  # and not one given as `seed=`
    frames: tuple[Location, ...] = ()  # of the call
    ignore: frozenset[str] = frozenset()  # kinds of finding
    live_nprocs: int = 0  # when the ranks stay alive between cells
    played_nodes: int = 1  # that one machine stands for


@dataclass
class RankHistory:
    device: str = ""  # empty until the user's code starts
    sites: dict[int, tuple[Location, ...]] = field(default_factory=dict)
    beat: events.Beat = field(default_factory=lambda: events.Beat(0))
    steady_beats: int = 0  # in a row, with no collective entered in between
    calls: int = 0
    recent: collections.deque[events.Called] = field(default_factory=lambda: collections.deque(maxlen=_RECENT_CALLS))
    queue: collections.deque[events.Called | events.Awaited] = field(
        default_factory=lambda: collections.deque(maxlen=_QUEUED)
    )
    destroyed: collections.deque[events.Destroying] = field(default_factory=lambda: collections.deque(maxlen=MAX_KEPT))
    threads: tuple[events.Thread, ...] | None = None
    workers: tuple[events.Thread, ...] | None = None
    raised: list[events.Raised] = field(default_factory=list)
    tensors: tuple[events.Held, ...] = ()
    failed_as: int = 0  # its place in the order in which failures were heard of
    returned: events.Returned | None = None
    exited: events.Exited | None = None
    interrupted: bool = False
    debugging: bool = False
    was_debugged: bool = False
    has_moved_on: bool = False  # since `threads` were taken
    found: list[Finding] = field(default_factory=list)
    profile: events.Profiled | None = None
    timings: Timings = field(default_factory=Timings)
    pace: Pace = field(default_factory=Pace)
    counted: int = 0
    has_reached_limit: bool = False  # it was ended after its `steps`, or needed a rank that was
    waits_on_the_limit: bool = False  # the latter
    gave_up: collections.deque[CallId] = field(default_factory=lambda: collections.deque(maxlen=MAX_KEPT))
    is_silent: bool = False  # it did not answer when it was asked for its stacks
    is_cut_short: bool = False  # its recording lacks its end

    @property
    def steps(self) -> int:
        """Recordings of version 1 only timed their steps."""
        return self.counted or self.timings.steps

    @property
    def failure(self) -> events.Failure | None:
        """The exception that ended the user's code."""
        return next((entry.failure for entry in self.raised if entry.phase in ("load", "run", "return")), None)

    @property
    def has_left(self) -> bool:
        """It ended well by itself, and will join no more collectives."""
        is_unproven = self.interrupted or self.has_reached_limit or self.is_cut_short
        return self.exited is not None and self.exited.code == 0 and not is_unproven

    @property
    def has_died(self) -> bool:
        """It ended badly with no exception to show, and not because it was told to."""
        is_ours = self.interrupted or self.has_reached_limit
        return self.exited is not None and self.exited.code != 0 and not is_ours and self.failure is None

    def quit(self, channel: Channel) -> events.Destroying | None:
        """The call with which it gave up the channel's group, if it has."""
        own = (each for each in self.destroyed if each.channel.generation == channel.generation)
        return next((each for each in own if each.channel.group in (None, channel.group)), None)

    def at(self, site: int) -> tuple[Location, ...]:
        """The user's frames at `site`, innermost first."""
        return self.sites.get(site, ())[::-1]


class History:
    def __init__(self, size: int, asked: Asked | None = None) -> None:
        self.asked = asked or Asked()
        self.ranks = [RankHistory() for _ in range(size)]
        self.ledger, self.life = Ledger(), Life(size)
        self.is_ended_by_cut = False  # what ended the ranks may be a smoke test's own doing
        self.notes: dict[str, None] = {}
        self.unwatched: dict[str, None] = {}
        self.wanted: events.WantsRanks | None = None
        self.wants_gpus = False
        self.looked_for_gpus: events.LookedForGpus | None = None
        self.is_frozen = False
        self.is_stopped_in_pdb = False
        self._failures = 0
        self._limits: set[bool] = set()  # of the ranks that were ended, whether that was after their Trainer

    def go_on_from(self, earlier: "History") -> None:
        self.ledger, self.unwatched = earlier.ledger, earlier.unwatched
        for record, before in zip(self.ranks, earlier.ranks, strict=True):
            record.device, record.sites, record.recent = before.device, before.sites, before.recent
            record.beat = events.Beat(0, before.beat.memory, before.beat.gpu_memory)

    def freeze(self) -> None:
        """Call it before stopping the ranks. What they do from then on is our doing, and no evidence."""
        self.is_frozen = True
        self.is_stopped_in_pdb |= any(record.debugging for record in self.ranks)
        for record in self.ranks:
            record.interrupted |= record.exited is None and record.failure is None and not record.has_reached_limit

    def add(self, rank: int, event: events.Event) -> tuple[events.Event, ...]:
        """Returns the events that follow from it."""
        record = self.ranks[rank]
        match event:
            case events.Called() | events.Beat() | events.Stacks() | events.Destroying() if self.is_frozen:
                pass
            case events.Called() | events.Raised() | events.Destroying() if record.has_reached_limit:
                pass
            case events.Called():
                record.calls, record.steady_beats = record.calls + 1, 0
                record.recent.append(event)
                record.pace.mark()
                if event.is_queued:
                    record.queue.append(event)
                return self.ledger.enter(rank, event)
            case events.Awaited():
                record.queue.append(event)
            case events.Counted():
                record.counted = event.steps
                record.pace.mark(ends_a_step=True)
            case events.Stepped():
                record.timings.add(event)
            case events.Beat():
                record.steady_beats = record.steady_beats + 1 if event.blocked == record.beat.blocked else 1
                record.pace.beat()
                record.has_moved_on |= event.site != record.beat.site
                if event.batches != record.beat.batches:
                    record.pace.mark()
                record.beat = msgspec.structs.replace(event, blocked=None) if record.has_reached_limit else event
            case events.Site():
                record.sites[event.id] = event.frames
            case events.Stacks(of_workers=True):
                record.workers = event.threads
            case events.Stacks():
                record.threads, record.is_silent, record.has_moved_on = event.threads, event.is_dumped, False
            case events.Note():
                self.notes[event.text] = None
                if event.unwatched:
                    self.unwatched[event.text] = None
            case events.Unknown() if len(self.notes) < MAX_KEPT:
                skipped = f"Events of the kind {event.written_as[:40]} were skipped. Upgrade ddp_notebook to read them."
                self.notes[skipped] = None
            case events.WantsRanks():
                self.wanted = event
            case events.WantsGpus():
                self.wants_gpus = True
            case events.LookedForGpus():
                self.looked_for_gpus = event
            case _:
                self._add_rare(record, event)
                self.life.add(rank, event, record.at)
        return ()

    def _add_rare(self, record: RankHistory, event: events.Event) -> None:
        match event:
            case events.Started():
                record.device = event.device
            case events.Raised() if len(record.raised) < MAX_KEPT or event.phase != "thread":
                if not record.interrupted or event.phase == "cleanup":
                    record.raised.append(event)
                    self._note_failure(record, event.phase == "run")
                    self._excuse_the_cut_off()
            case events.Exited():
                record.exited, record.debugging = event, False
                self._note_failure(record, record.has_died)
            case events.Holding():
                record.tensors = event.tensors
            case events.Returned():
                record.returned = event
            case events.Interrupted():
                record.interrupted = record.failure is None
                self.is_stopped_in_pdb |= not self.is_frozen and record.was_debugged
                self._excuse_the_cut_off()
            case events.Debugging():
                record.debugging, record.was_debugged = event.active, True
            case events.Found():
                record.found.append(event.finding)
            case events.Profiled():
                record.profile = event
            case events.ReachedLimit():
                record.has_reached_limit = True
                self._limits.add(event.is_after_trainer)
            case events.Destroying():
                record.destroyed.append(event)
            case events.GaveUp():
                record.gave_up.append(event.call_id)

    def _excuse_the_cut_off(self) -> None:
        """A rank whose pdb is quit leaves before its peers are stopped. Either side may be heard of first."""
        if not self.is_stopped_in_pdb or any(record.has_left or record.has_died for record in self.ranks):
            return
        failed = [(record, record.failure) for record in self.ranks if record.failure]
        if all(failure.disconnected for _, failure in failed):
            for record, _ in failed:
                record.raised = [each for each in record.raised if each.phase in ("cleanup", "thread")]
                record.interrupted, record.failed_as = True, 0

    def _note_failure(self, record: RankHistory, has_failed: bool) -> None:
        if has_failed and not record.failed_as:
            self._failures = record.failed_as = self._failures + 1

    def has_outstayed(self, rank: int) -> bool:
        """It has taken all of its `steps` inside a Trainer, so whatever it still waits for is none of our doing."""
        record = self.ranks[rank]
        return self._limits == {True} and record.counted >= (self.asked.steps or 0) and not record.has_reached_limit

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
