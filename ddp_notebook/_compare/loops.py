"""Holds a whole training loop on several ranks against one process that is given their batches."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ddp_notebook._compare import causes, divergence
from ddp_notebook._compare.divergence import Ranks, Walk
from ddp_notebook._compare.verdicts import Outcome
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.measures import Measure, Role
from ddp_notebook._results.comparison import Difference, Point
from ddp_notebook._results.trial import Trial

RunMeasured = Callable[[Measure, int | None], Trial]  # the second argument ends it sooner than the caller asked


@dataclass(frozen=True)
class Parity:
    steps: int = 0
    first: Difference | None = None
    findings: tuple[Finding, ...] = ()
    reason: str = ""  # for the table
    notes: tuple[str, ...] = ()
    points: tuple[Point, ...] = ()

    def added_to(self, outcome: Outcome) -> Outcome:
        row = outcome.row
        if not self.steps:
            return outcome
        if self.findings and row.verdict == "passed":
            has_error = any(finding.severity == "error" for finding in self.findings)
            reason = "; ".join(filter(None, (row.reason, self.reason)))
            row = dataclasses.replace(row, verdict="failed" if has_error else "differs", reason=reason)
        gradients = f"apart from step {self.first.step}" if self.first else "the same"
        return Outcome(dataclasses.replace(row, gradients=gradients), (*outcome.findings, *self.findings))


def steps_of(measure: Measure, ranks: int) -> Iterator[Ranks]:
    return zip(*(measure.read("steps", rank) for rank in range(ranks)), strict=False)


class MeasuredLoop:
    """Every measured run puts back the files that it changed."""

    def __init__(self, run: RunMeasured, new_folder: Callable[[], str], *, calms_norms: bool = False) -> None:
        self._run, self._new_folder = run, new_folder
        self._measure = Measure(new_folder(), "ranks", calms_norms=calms_norms)
        self.trial = run(self._measure, None)
        self._ranks = len(self.trial.ranks)
        self._remarks = {key: text for rank in range(self._ranks) for key, text in self._measure.remarks(rank).items()}

    def is_as_written(self, *, undoes: bool) -> bool:
        """Whether the measured run can stand for the DDP trial."""
        is_changed = self._remarks.keys() & {"calmed", "disturbed"} or (self.trial.files and not undoes)
        return self.trial.outcome == "stopped" or not (is_changed or self.trial.outcome == "failed")

    def parity(self) -> Parity:
        trial = self.trial
        if trial.outcome != "finished" or not trial.steps or any(f.kind == "separate-copies" for f in trial.findings):
            return Parity()
        walked, has_more_rows = self._walk()
        notes = [_not_compared(walked)] * bool(walked.stop)
        if walked.steps and "calmed" in self._remarks:
            notes.append("Dropout was switched off in the runs whose numbers were compared.")
        parity = Parity(walked.steps, notes=tuple(notes), points=tuple(walked.points))
        if not (found := walked.divergence or walked.hidden):
            return parity
        cause = causes.of(found, has_more_rows=has_more_rows)
        if not walked.divergence:
            opening = "only clipping keeps the gradients from differing from one process's"
            finding = causes.finding(found, cause._replace(is_expected=True), opening)
            return dataclasses.replace(parity, findings=(finding,), reason=f"{cause.name}, hidden by clipping")
        findings, reason = [causes.finding(found, cause)], cause.name
        if cause.name == "BatchNorm" and not self._measure.calms_norms:  # it must hide no other cause
            rest = MeasuredLoop(self._run, self._new_folder, calms_norms=True).parity()
            findings += [_with_norms_off(each) for each in rest.findings]
            reason += f" and {rest.reason}" * bool(rest.findings)
        first = Difference(found.step, found.quantity)
        return dataclasses.replace(parity, first=first, findings=tuple(findings), reason=reason)

    def _walk(self) -> tuple[Walk, bool]:
        """Also whether one process was given the batches of loaders."""
        first = next(steps_of(self._measure, self._ranks), None)
        if first is None:
            return Walk(stop=self._remarks.get("cut", "some ranks took no optimizer step")), False
        walked, one = self._against("joined")
        has_loaders = any(self._measure.file("").parent.glob("ranks-0-data-*"))
        passes = sum(len(step.losses) for step in next(steps_of(one, 1), ()))
        if not walked.steps and has_loaders and passes == len(first[0].losses) * self._ranks:
            return self._against("in turn")[0], False  # it accumulates for the ranks that it lacks
        return walked, has_loaders

    def _against(self, role: Role) -> tuple[Walk, Measure]:
        one = dataclasses.replace(self._measure, role=role, ranks=self._ranks)
        taken = max(step.number for step in self._measure.read("steps"))
        trial = self._run(one, taken if "cut" in self._remarks else None)
        pairs = zip(steps_of(one, 1), steps_of(self._measure, self._ranks), strict=False)
        walked = divergence.walk(pairs, needs_equal_inputs=True)
        failure = next((f.message.partition("\n")[0] for f in trial.findings if f.severity == "error"), trial.outcome)
        if not walked.stop and walked.steps < self.trial.steps:
            ending = (
                "one process took fewer steps"
                if trial.ok
                else f"one process did not get that far ({failure.rstrip('.')})"
            )
            walked.stop = one.remarks().get("cut") or self._remarks.get("cut") or ending
        return walked, one


def _not_compared(walked: Walk) -> str:
    if walked.steps:
        return f"The numbers were compared up to step {walked.steps:,} only, since {walked.stop}."
    return f"The numbers were not compared with those of one process, since {walked.stop}."


def _with_norms_off(finding: Finding) -> Finding:
    return dataclasses.replace(finding, message=f"with BatchNorm switched off, {finding.message}")
