"""`stall` and `collective-mismatch` in a job that was not watched, of which only each rank's last wait is known."""

from collections.abc import Mapping, Sequence
from typing import Literal

from ddp_notebook._diagnose.faults import mismatch, stall, wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry, Role
from ddp_notebook._diagnose.state.desync import Desync
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding, Location, Severity, name_ranks
from ddp_notebook._protocol.events import Called, Event

# The first three prove that the rank was held. A peer that dies cuts the others off, and a record may just end.
Waiting = Literal["timed out", "waited", "waits", "was cut off", "was last seen"]
_PROOFS = ("timed out", "waited", "waits")
_PLURALS = {"waits": "wait", "was cut off": "were cut off", "was last seen": "were last seen"}
GPU_WORK = "a wait for its GPU"  # NCCL's calls return at once, so a rank stops at a later line, in no collective
_ONE_TO_ONE = ("send", "recv", "coalesced", GPU_WORK, "")  # ranks may rightly differ in these
_LOOK = (
    "Look for what {} does alone just before that collective: evaluating, saving, loading data, or leaving the loop "
    "early. If it is only slow, raise the timeout of init_process_group. While a job hangs, `ddp-notebook attach PID` "
    "shows each rank's line."
)
_OTHER_RANKS = "Get the same from the machine that runs {}: its log, its dumps, or `ddp-notebook attach PID` there."
_NETWORK = (
    "If the job has ranks beyond these, look at those first. Otherwise a network or a GPU may have failed, or the "
    "ranks may differ in something that does not show here. Run the job with NCCL_DEBUG=WARN, and see `dmesg` for Xid "
    "errors on its machines."
)


class Waited(Event, tag="Waited", frozen=True):
    call: Called  # numbered 0 where its place in the group is unknown
    how: Waiting
    absent: tuple[int, ...] | None = None  # the members that did not enter it, where the source shows that


class Unheard(Event, tag="Unheard", frozen=True):
    """The source holds nothing of this rank."""


class LeftWaiting(Fault):
    role = Role.LAST_RESORT
    hears = (Waited, Unheard)

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._waits: dict[int, Waited] = {}
        self._unheard: set[int] = set()

    def hear(self, rank: int, event: Waited | Unheard) -> None:
        if isinstance(event, Waited):
            self._waits[rank] = event
        else:
            self._unheard.add(rank)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        return [self._explain()] if self._waits else []

    def _explain(self) -> Finding:
        waits, records = self._waits, self.history.ranks
        held = {rank for rank, wait in waits.items() if wait.how in _PROOFS}
        absences = {id(wait.absent): wait.absent for wait in waits.values()}.values()  # many ranks share one
        needed = {rank for absent in absences for rank in (range(len(records)) if absent is None else absent)}
        away = sorted(needed - set(waits))
        if left := [rank for rank in away if records[rank].has_left]:
            return self._mismatch(left, f"{name_ranks(left)} finished, while {self._waiters()}")
        if (heard := [rank for rank in away if rank not in self._unheard]) and held:
            return self._stall(heard)
        is_live = any(wait.how == "waits" for wait in waits.values())
        if away and held and not is_live and len(away) <= max(1, len(waits) - 1):
            return self._stall(away)
        if away:
            why = f"Nothing here shows what became of {name_ranks(away)}."
            return self._undecided(away, why, _OTHER_RANKS.format(name_ranks(away)))
        if held and (odd := self._odd_ones_out(in_a_ring=any(held.intersection(each or ()) for each in absences))):
            others = sorted(set(waits) - set(odd))
            who = f"{name_ranks(odd)} and {name_ranks(others)}" if others else name_ranks(odd)
            return self._mismatch(odd, f"Deadlock: {who} {'wait' if is_live else 'waited'} in different collectives")
        if held and (late := sorted(set(waits) - held)):
            return self._stall(late)
        busy = " GPUs that are only busy look the same." * is_live
        return self._undecided([], f"No rank is known to have stayed away, so no cause shows.{busy}", _NETWORK)

    def _odd_ones_out(self, *, in_a_ring: bool) -> list[int]:
        """None unless it is clear that the ranks wait for each other: a dead link would also hold up other groups."""
        waits = self._waits
        if in_a_ring:
            return wording.odd_ranks({rank: wait.call.channel for rank, wait in waits.items()})
        calls = {rank: wait.call for rank, wait in waits.items() if wait.call.primitive not in _ONE_TO_ONE}
        groups = wording.sides({rank: call.channel.group for rank, call in calls.items()}).values()
        views = {rank: (call.primitive, call.number) for rank, call in calls.items()}
        is_divided = any(len({views[rank] for rank in ranks}) > 1 for ranks in groups)
        is_one_alone = len(calls) == len(waits) and any(len(ranks) == 1 for ranks in groups)
        if len(set(views.values())) > 1 and (is_divided or is_one_alone):
            return wording.odd_ranks(views)
        return []

    def _stall(self, suspects: list[int]) -> Finding:
        causes = [stall.why_stuck(self.history.ranks[rank]) for rank in suspects]
        why, fix, frames = causes[0]
        headline = f"{self._waiters(suspects)}, and {name_ranks(suspects)} did not join in"
        if frames:
            headline = f"{self._waiters(suspects)} for {name_ranks(suspects)}, which "
            headline += ("is" if len(suspects) == 1 else "are") + wording.at(frames)
        else:
            why = "\nThe ranks that wait are victims. Nothing here shows what kept the others away."
            fix = _LOOK.format(name_ranks(suspects) if len(suspects) == 1 else "each of those ranks")
        return self._finding("stall", suspects, f"{headline}.{why}", fix, [cause[2] for cause in causes])

    def _mismatch(self, odd: list[int], headline: str) -> Finding:
        calls = {rank: wait.call for rank, wait in self._waits.items()}
        some = next(iter(calls.values()))
        how: Literal["ring", "left"] = "ring" if odd[0] in calls else "left"
        fix = mismatch.fix_for(Desync(how, (some.channel, some.number), calls), None)
        return self._finding("collective-mismatch", odd, headline, fix, [self._frames(rank) for rank in odd])

    def _undecided(self, ranks: list[int], why: str, fix: str) -> Finding:
        return self._finding("undecided", ranks, f"{self._waiters()}.\n{why}", fix, [])

    def _finding(
        self, kind: str, ranks: list[int], message: str, fix: str, stacks: list[tuple[Location, ...]]
    ) -> Finding:
        rows = {rank: self._row(rank) for rank in {*ranks, *self._waits}}
        places = wording.locations([*filter(None, stacks), *map(self._frames, sorted(self._waits))])
        severity: Severity = "warning" if kind == "undecided" else "error"
        return Finding(
            kind, severity, f"{wording.sentence(message)}\n\n{wording.table(rows)}", fix, (), tuple(ranks), places
        )

    def _waiters(self, but: Sequence[int] = ()) -> str:
        """Such as `ranks 0-1 timed out in barrier`, for the wait that most ranks share."""
        waits: Mapping[int, Waited] = {rank: wait for rank, wait in self._waits.items() if rank not in but}
        proven = {rank: wait for rank, wait in waits.items() if wait.how in _PROOFS} or waits
        (how, where), ranks = wording.sides({r: (wait.how, _named(wait.call)) for r, wait in proven.items()}).popitem()
        return wording.subject(ranks, how, _PLURALS.get(how, how)) + where

    def _row(self, rank: int) -> tuple[str, ...]:
        record = self.history.ranks[rank]
        if wait := self._waits.get(rank):
            return describe(wait), *wording.line_cells(self._frames(rank))
        if frames := stall.position(record):
            return "elsewhere", *wording.line_cells(frames)
        if record.recent:
            return f"was last seen{_named(record.recent[-1])}", *wording.line_cells(record.at(record.recent[-1].site))
        return "finished" if record.has_left else "not heard of" if rank in self._unheard else "did not wait", "", ""

    def _frames(self, rank: int) -> tuple[Location, ...]:
        return self.history.ranks[rank].at(self._waits[rank].call.site) if rank in self._waits else ()


def describe(wait: Waited) -> str:
    return wait.how + _named(wait.call)


def _named(call: Called) -> str:
    if not call.number:
        return f" in {call.operation}" if call.operation else ""
    group = "" if call.channel.group is None else f" of group {call.channel.group}"
    return (
        f" in {call.operation} (collective {call.number}{group})" if call.operation else f" in collective {call.number}"
    )
