"""Holds a whole training loop on several ranks against one process that is given their batches."""

import dataclasses
from collections.abc import Callable

from ddp_notebook._compare import causes, divergence
from ddp_notebook._compare.divergence import Walk
from ddp_notebook._compare.runs import MeasuredRun, Runs
from ddp_notebook._compare.verdicts import Parity, not_compared
from ddp_notebook._protocol.measures import Measure, Role
from ddp_notebook._results.comparison import Difference


class MeasuredLoop:
    def __init__(self, runs: Runs, new_folder: Callable[[], str], *also_off: str) -> None:
        self._runs, self._new_folder, self._also_off = runs, new_folder, also_off
        measure = Measure(new_folder(), "ranks", switches_off=("dropout", *also_off))
        self.run = MeasuredRun(runs.measured(measure), measure)

    def parity(self) -> Parity:
        trial = self.run.trial
        if trial.outcome != "finished" or not trial.steps or any(f.kind == "separate-copies" for f in trial.findings):
            return Parity()
        walked, has_more_rows = self._walk()
        if not walked.steps:
            return not_compared(_not_compared(walked))
        notes = [_not_compared(walked)] * bool(walked.stop)
        if "dropout" in self.run.switched_off:
            notes.append("Dropout was switched off in the runs whose numbers were compared.")
        parity = Parity(walked.steps, notes=tuple(notes), points=tuple(walked.points))
        if not (found := walked.divergence or walked.hidden):
            return parity
        cause = causes.of(found, has_more_rows=has_more_rows)
        if not walked.divergence:
            opening = "only clipping keeps the gradients from differing from one process's"
            finding = causes.finding(found, cause._replace(is_expected=True), opening, without=self._also_off)
            return dataclasses.replace(parity, findings=(finding,), reason=f"{cause.name}, hidden by clipping")
        findings, reason = [causes.finding(found, cause, without=self._also_off)], cause.name
        if cause.name == "BatchNorm" and not self._also_off:  # it must hide no other cause
            rest = MeasuredLoop(self._runs, self._new_folder, "BatchNorm").parity()
            findings += rest.findings if rest.steps else ()
            reason += f" and {rest.reason}" * bool(rest.steps and rest.findings)
        first, told = Difference(found.step, found.quantity), f"apart from step {found.step}"
        return dataclasses.replace(parity, first=first, findings=tuple(findings), reason=reason, gradients=told)

    def _walk(self) -> tuple[Walk, bool]:
        """Also whether one process was given the batches of loaders."""
        first = next(self.run.steps(), None)
        if first is None:
            return Walk(stop=self.run.remarks.get("cut", "some ranks took no optimizer step")), False
        walked, one = self._against("joined")
        has_loaders = any(self.run.measure.file("").parent.glob("ranks-0-data-*"))
        passes = sum(len(step.losses) for step in next(one.steps(), ()))
        if not walked.steps and has_loaders and passes == len(first[0].losses) * len(first):
            return self._against("in turn")[0], False  # it accumulates for the ranks that it lacks
        return walked, has_loaders

    def _against(self, role: Role) -> tuple[Walk, MeasuredRun]:
        measure = dataclasses.replace(self.run.measure, role=role, ranks=len(self.run.trial.ranks))
        taken = max(step.number for step in self.run.measure.read("steps"))
        trial = self._runs.measured(measure, taken if "cut" in self.run.remarks else None)
        one = MeasuredRun(trial, measure)
        pairs = zip(one.steps(), self.run.steps(), strict=False)
        walked = divergence.walk(pairs, needs_equal_inputs=True)
        failure = next((f.message.partition("\n")[0] for f in trial.findings if f.severity == "error"), trial.outcome)
        if not walked.stop and walked.steps < taken:
            ending = (
                "one process took fewer steps"
                if trial.ok
                else f"one process did not get that far ({failure.rstrip('.')})"
            )
            walked.stop = one.remarks.get("cut") or self.run.remarks.get("cut") or ending
        return walked, one


def _not_compared(walked: Walk) -> str:
    if walked.steps:
        return f"The numbers were compared up to step {walked.steps:,} only, since {walked.stop}."
    return f"The numbers were not compared with those of one process, since {walked.stop}."
