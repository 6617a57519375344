"""Turns trials and the spawn check into the rows, findings and headline of a comparison."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ddp_notebook import _data_parallel
from ddp_notebook._findings import Finding
from ddp_notebook._results.comparison import Difference, Point, Row, Verdict
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial

WHERE = {"single": "on one device", "dp": "under DP", "ddp": "under DDP"}
_EVERYWHERE = WHERE | {"spawn": "under spawn", "unbroken": "in the unbroken run", "resumed": "after resuming"}
FOR_DDP = "A script that uses ranks is not tried under DataParallel."
_FROM_MAIN = ("cell-definition", "main-guard")


@dataclass(frozen=True)
class Outcome:
    row: Row
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Parity:
    """How a run's numbers compare with one process's."""

    steps: int = 0
    first: Difference | None = None
    findings: tuple[Finding, ...] = ()
    reason: str = ""  # for the table, as is the next
    gradients: str = "the same"
    notes: tuple[str, ...] = ()
    points: tuple[Point, ...] = ()
    loss: float | None = None

    def added_to(self, outcome: Outcome) -> Outcome:
        row = dataclasses.replace(outcome.row, loss=self.loss)
        if not self.steps:
            if not self.findings or row.verdict != "passed":
                return Outcome(row, outcome.findings)
            row = dataclasses.replace(row, verdict="undecided", reason=self.reason)
            return Outcome(row, (*outcome.findings, *self.findings))
        if self.findings and row.verdict == "passed":
            verdict = _judged(row.name, self.findings).row.verdict
            reason = "; ".join(filter(None, (row.reason, self.reason)))
            row = dataclasses.replace(row, verdict="differs" if verdict == "passed" else verdict, reason=reason)
        return Outcome(dataclasses.replace(row, gradients=self.gradients), (*outcome.findings, *self.findings))


def not_compared(why: str) -> Parity:
    """For a run that trained, and of which no step could be held against one process."""
    fix = "This says nothing against your code. The ranks were still watched for faults of their own."
    return Parity(findings=(Finding("undecided", "warning", why, fix),), reason="not compared", notes=(why,))


def of_trial(strategy: str, trials: Mapping[str, Trial], is_module: bool) -> Outcome:
    trial = trials.get(strategy)
    if trial is None or trial.outcome == "stopped":
        stopped = Finding("undecided", "warning", "The comparison was stopped.", "Run it again to its end.")
        return Outcome(Row(strategy, "undecided", "stopped" if trial else "not run"), (stopped,))
    if reason := _does_not_apply(trial, trials, is_module):
        return Outcome(Row(strategy, "skipped", reason))
    return of_run(strategy, trial)


def of_run(strategy: str, trial: Trial) -> Outcome:
    outcome = _judged(strategy, trial.findings)
    if outcome.row.verdict == "passed" and not trial.ok:
        return Outcome(Row(strategy, "failed", trial.outcome), (Finding(trial.outcome, "error", trial.outcome, ""),))
    if trial._is_rehearsed:
        reason = f"rehearsed: {outcome.row.reason}" if outcome.row.reason else "rehearsed"
        return dataclasses.replace(outcome, row=dataclasses.replace(outcome.row, reason=reason))
    return outcome


def of_spawn(report: Report | None) -> Outcome:
    """Nearly everything in a notebook is defined in a cell, and that alone is no fault of the model's."""
    if report is None:
        return Outcome(Row("spawn", "skipped", "there is no object to send"))
    outcome = _judged("spawn", [finding for finding in report.findings if finding.kind not in _FROM_MAIN])
    if outcome.row.verdict == "passed" and not report.ok:
        return Outcome(Row("spawn", "passed", "once its classes and functions are in a module"), outcome.findings)
    return outcome


def findings(outcomes: Mapping[str, Outcome]) -> tuple[Finding, ...]:
    """Each fault once, with where it showed. Errors come first, and among them what fails even on one device."""
    alike: dict[object, tuple[Finding, list[str]]] = {}
    for name, outcome in outcomes.items():
        for finding in outcome.findings:
            # Messages name the ranks, which differ between the runs.
            gist = finding.raised or bool(finding.traceback) or finding.message
            key = (finding.kind, finding.paths, finding.locations[:1], gist)
            alike.setdefault(key, (finding, []))[1].append(name)
    placed = [
        dataclasses.replace(finding, message=f"{_places(names)[0].upper()}{_places(names)[1:]}: {finding.message}")
        for finding, names in alike.values()
    ]
    return tuple(sorted(placed, key=lambda finding: finding.severity != "error"))


def summary(title: str, rows: Sequence[Row]) -> str:
    works = "runs" if any(row.verdict == "undecided" for row in rows) else "works"
    verbs = {works: ("passed", "differs"), "fails": ("failed",), "is undecided": ("undecided",)}
    groups = {verb: [row.name for row in rows if row.verdict in verdicts] for verb, verdicts in verbs.items()}
    told = f"{title} " + "; it ".join(f"{verb} {_places(names)}" for verb, names in groups.items() if names)
    steps = {row.steps for row in rows} - {None}
    return f"{told} ({next(iter(steps))} step{'s' * (steps != {1})})" if len(steps) == 1 else told


def _does_not_apply(trial: Trial, trials: Mapping[str, Trial], is_module: bool) -> str:
    """A function is written for one way of training, and it is no fault that the others do not suit it."""
    ddp = trials.get("ddp")
    uses_ranks = ddp is not None and any(rank.collectives for rank in ddp.ranks)
    if trial.strategy == "dp" and _data_parallel.UNUSED in trial.notes:
        return "it does not use nn.DataParallel"
    if FOR_DDP in trial.notes:
        return "it is written for DDP"
    if is_module or ddp is None:
        return ""
    if trial is ddp:
        is_idle = any(finding.kind == "nothing-ran" for finding in trial.findings)
        return (
            "it does not use DDP or any collective"
            if trial.outcome == "finished" and not uses_ranks and not is_idle
            else ""
        )
    faults = [finding for finding in trial.findings if finding.severity == "error"]
    shared = {finding.locations[:1] for finding in faults} & {finding.locations[:1] for finding in ddp.findings}
    if (
        uses_ranks
        and faults
        and not shared
        and all(finding.kind in ("exception", "stall", "rank-count") for finding in faults)
    ):
        return f"it is written for several ranks, and with one: {_headline(faults[0])}"
    return ""


def _judged(name: str, found: Sequence[Finding]) -> Outcome:
    errors = [finding for finding in found if finding.severity == "error"]
    undecided = [finding for finding in found if finding.kind == "undecided"]
    verdict: Verdict = "failed" if errors else "undecided" if undecided else "passed"
    told = errors or undecided
    more = f" (and {len(told) - 1} more)" if len(told) > 1 else ""
    warnings = f"{len(found)} warning{'s' * (len(found) > 1)}" if found else ""
    return Outcome(Row(name, verdict, _headline(told[0]) + more if told else warnings), tuple(found))


def _headline(finding: Finding) -> str:
    return finding.message.partition("\n")[0]


def _places(names: Iterable[str]) -> str:
    *others, last = (_EVERYWHERE[name] for name in dict.fromkeys(names))
    return f"{', '.join(others)} and {last}" if others else last
