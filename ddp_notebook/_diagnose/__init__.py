"""From what the ranks said to what is wrong. Pure: no process, no clock, no torch."""

from collections.abc import Sequence

from ddp_notebook._diagnose.faults import (
    crossed,
    data,
    deaths,
    divergence,
    exceptions,
    mismatch,
    model_mismatch,
    non_finite,
    nothing_ran,
    rank_count,
    reduction,
    separate_copies,
    stall,
)
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding
from ddp_notebook._results.trial import Outcome


def diagnose(history: History, outcome: Outcome, lost: Sequence[Finding] = ()) -> tuple[Finding, ...]:
    """Root cause first. A fault's consequences, such as the mismatch that follows a crash, are not repeated.

    `lost` names the machines that vanished, of which the ranks' events can only show the effects.
    """
    if miscounted := rank_count.find(history):
        return tuple(miscounted)
    different_models = model_mismatch.find(history)
    unreduced = different_models or reduction.find(history)
    parting = mismatch.parting(history, final=outcome != "running")
    explained = parting.involved if parting and parting.is_certain else frozenset()
    if different_models:
        explained = frozenset(range(len(history.ranks))) if parting or history.failed_in_setup() else explained
    crashes = [*exceptions.find(history, explained, parting, bool(unreduced)), *deaths.find(history, explained)]
    ending = [*unreduced, *crashes, *lost]
    if parting and not ending:
        ending = [mismatch.explain(history, parting)]
    if not ending and outcome in ("timed-out", "stopped"):
        ending = stall.find(history, outcome)
    ending = exceptions.with_aftermath(history, ending)
    if not ending and outcome == "finished" and not any(finding.severity == "error" for finding in history.found()):
        ending = nothing_ran.find(history) or separate_copies.find(history)
    broken = non_finite.find(history)
    drifts = [] if unreduced or crossed.mixed_gradients(history) else divergence.find(history)
    silent = [*crossed.find(history), *drifts, *data.find(history)]
    findings = (*broken, *ending, *history.found(), *silent, *exceptions.in_cleanup(history, ending))
    return tuple(sorted(findings, key=lambda finding: finding.severity != "error"))


def excuse_the_outlasted(history: History) -> None:
    """A rank that needs a peer which was ended after its `steps` has had its last step too, and is at no fault."""
    ended = {rank for rank, record in enumerate(history.ranks) if record.has_sufficed}
    failed = {rank: record.failure for rank, record in enumerate(history.ranks) if record.failure}
    if not ended or history.ledger.clash or any(record.has_died for record in history.ranks):
        return
    if all(failure.disconnected for failure in failed.values()):
        awaited = stall.awaited(history)
        for rank in (*failed, *(rank for rank, absent in awaited.items() if not ended.isdisjoint(absent))):
            history.ranks[rank].has_sufficed, history.ranks[rank].is_outlasted = True, True
            history.ranks[rank].raised.clear()


def is_deadlocked(history: History) -> bool:
    """Whether it is proven that the trial cannot end well."""
    return mismatch.parting(history, final=False) is not None
