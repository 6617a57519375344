"""From what the ranks said to what is wrong. Pure: no process, no clock, no torch."""

from collections.abc import Sequence

from ddp_notebook._diagnose import tensors
from ddp_notebook._diagnose.faults import FAULTS, stall, wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry, Replay
from ddp_notebook._diagnose.state.desync import find_desync
from ddp_notebook._diagnose.state.history import Asked, History
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.events import Event
from ddp_notebook._results.trial import Outcome


class Diagnosis:
    """Takes in the events of one trial or recording."""

    def __init__(self, size: int, asked: Asked | None = None, earlier: "Diagnosis | None" = None) -> None:
        """For live ranks, `earlier` is that of their last cell."""
        self.history = History(size, asked)
        self._faults = {kind: kind(self.history) for kind in FAULTS}
        self._told: set[type[Fault]] = set()
        if earlier:
            self.history.go_on_from(earlier.history)
            for kind, fault in earlier._faults.items():
                self._faults[kind].go_on_from(fault, was_told=kind in earlier._told)
        self._hearers: dict[type[Event], list[Fault]] = {}
        for fault in self._faults.values():
            for event in fault.hears:
                self._hearers.setdefault(event, []).append(fault)

    def add(self, rank: int, event: Event) -> None:
        for heard in (event, *self.history.add(rank, event)):
            for fault in self._hearers.get(type(heard), ()):
                fault.hear(rank, heard)

    def findings(self, outcome: Outcome, lost: Sequence[Finding] = ()) -> tuple[Finding, ...]:
        """Root cause first. A fault's consequences, such as the mismatch that follows a crash, are not repeated."""
        desync = find_desync(self.history, final=outcome != "running")
        explained = desync.involved if desync and desync.is_certain else frozenset()
        inquiry = Inquiry(self._faults, outcome, desync, lost, explained)
        for kind, fault in self._faults.items():
            if not inquiry.is_ruled_out(fault):
                inquiry.found[kind] = [
                    each for each in fault.find(inquiry) if each.kind not in self.history.asked.ignore
                ]
        self._told = {kind for kind, found in inquiry.found.items() if found}
        findings = (tensors.added_to(each, self.history) for found in inquiry.found.values() for each in found)
        return tuple(sorted(findings, key=lambda finding: finding.severity != "error"))


def replay_of(kind: str) -> Replay:
    return next((fault.replays[kind] for fault in FAULTS if kind in fault.replays), Replay())


def excuse_waits_on_the_limit(history: History) -> None:
    """A rank that needs a peer which was ended after its `steps` has had its last step too, and is at no fault."""
    _excuse_the_cut(history)
    ended = {rank for rank, record in enumerate(history.ranks) if record.has_reached_limit}
    if not ended or history.ledger.clash or any(record.has_died for record in history.ranks):
        return
    failed = {rank: record.failure for rank, record in enumerate(history.ranks) if record.failure}
    if all(failure.disconnected for failure in failed.values()):
        awaited = stall.awaited(history)
        waiting = (*failed, *(rank for rank, absent in awaited.items() if not ended.isdisjoint(absent)))
        for rank in (rank for rank in waiting if not history.has_outstayed(rank)):
            history.ranks[rank].has_reached_limit, history.ranks[rank].waits_on_the_limit = True, True
            history.ranks[rank].raised.clear()


def _excuse_the_cut(history: History) -> None:
    """Where a smoke test's short epoch may be what has failed, the trial ends there, and says that it cannot tell."""
    if history.is_ended_by_cut or not history.asked.steps:
        return
    raised = [record.failure for record in history.ranks if record.failure and not record.failure.disconnected]
    desync = find_desync(history, final=False)
    if desync:
        quits = (history.ranks[rank].quit(desync.call_id[0]) for rank in desync.left)
        raised += [call.handling for call in (*desync.calls.values(), *quits) if call and call.handling]
    if raised and all(failure.may_be_ours for failure in raised):
        first, where = raised[0], wording.at(raised[0].frames[::-1])
        what = f"The code raised {first.type}{where}" + "".join(
            f" ({line[:200]})" for line in first.message.splitlines()[:1]
        )
        why = "It may only be that the smoke test cut its loaders short"
    elif not raised and history.life.has_cut_ranks_apart and desync:
        what, why = "The ranks went separate ways", "The smoke test could not cut their loaders short alike"
    else:
        return
    history.is_ended_by_cut = True
    history.unwatched[f"{what}. {why}, so nothing after that was tried. A trial without steps would tell."] = None
    for record in history.ranks:
        record.has_reached_limit = record.waits_on_the_limit = True
        record.raised.clear()


def is_deadlocked(history: History) -> bool:
    """Whether it is proven that the trial cannot end well."""
    return find_desync(history, final=False) is not None
