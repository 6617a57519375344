"""Holds a whole training loop on several ranks against one process that is given their batches."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from ddp_notebook._compare import causes, divergence, dividing
from ddp_notebook._compare.divergence import Walk
from ddp_notebook._compare.runs import MeasuredRun, Runs
from ddp_notebook._compare.verdicts import Parity, not_compared
from ddp_notebook._protocol.measures import Measure, Role
from ddp_notebook._results.comparison import Difference

_UNPAIRED = (
    "the ranks' own parameters, such as experts, gave one process other outputs in each order that was tried. Either "
    "they are numbered otherwise, or a rank's output is wrong. To tell which, seed each expert by its number"
)


class _Walked(NamedTuple):
    walk: Walk
    has_more_rows: bool = False  # one process was given the batches of loaders
    parts: frozenset[str] = frozenset()  # the labels of the ranks' own parameters
    starts_alike: bool = True  # one process had built those as the ranks did


class MeasuredLoop:
    def __init__(self, runs: Runs, new_folder: Callable[[], str], *also_off: str) -> None:
        self._runs, self._new_folder, self._also_off = runs, new_folder, also_off
        measure = Measure(new_folder(), "ranks", switches_off=("dropout", *also_off))
        self.run = MeasuredRun(runs.measured(measure), measure)

    def parity(self) -> Parity:
        trial = self.run.trial
        if trial.outcome == "finished" and not trial.steps and "by hand" in self.run.remarks:
            return not_compared(_not_compared(Walk(stop=self.run.remarks["by hand"])))
        if trial.outcome != "finished" or not trial.steps or any(f.kind == "separate-copies" for f in trial.findings):
            return Parity()
        if not (done := self._walk(self.run)).walk.steps:
            done = self._with_divided_parameters() or done
        if not (walked := done.walk).steps:
            return not_compared(_not_compared(walked))
        notes = [_not_compared(walked)] * bool(walked.stop)
        if "dropout" in self.run.switched_off:
            notes.append("Dropout was switched off in the runs whose numbers were compared.")
        parity = Parity(walked.steps, notes=tuple(notes), points=tuple(walked.points))
        if not (found := walked.divergence or walked.hidden):
            return parity
        cause = causes.of(found, has_more_rows=done.has_more_rows, parts=done.parts)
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

    def _with_divided_parameters(self) -> _Walked | None:
        """Where the ranks' own parameters, together, are those of one process."""
        tried = []
        for parts in dividing.ways(self.run.measure, len(self.run.trial.ranks)):
            measure = dataclasses.replace(self.run.measure, folder=self._new_folder(), parts=parts)
            run = MeasuredRun(self._runs.measured(measure), measure)
            if run.trial.outcome != "finished":
                return _Walked(Walk(stop="the run that measured each rank's own parameters did not finish"))
            tried.append(done := self._walk(run))
            found = done.walk.divergence
            if not found or found.step > 1 or found.quantity in ("lr", "weights") or found.factor:
                return done
        for done in tried:  # a wrong pairing of the experts must not be taken for the user's fault
            found = done.walk.divergence
            if found and (done.starts_alike or found.quantity != "loss" or not causes.of_layers(found)):
                return done
        return _Walked(Walk(stop=_UNPAIRED)) if tried else None

    def _walk(self, run: MeasuredRun) -> _Walked:
        first = next(run.steps(), None)
        if first is None:
            return _Walked(Walk(stop=run.remarks.get("cut", "some ranks took no optimizer step")))
        walked, one = self._against(run, "joined")
        has_loaders = any(run.measure.file("").parent.glob("ranks-0-data-*"))
        passes = sum(len(step.losses) for step in next(one.steps(), ()))
        if not walked.steps and has_loaders and passes == len(first[0].losses) * len(first):
            walked, has_loaders = self._against(run, "in turn")[0], False  # it accumulates for the ranks that it lacks
        parts = frozenset(part.label for part in run.measure.parts)
        return _Walked(walked, has_loaders, parts, "other parts" not in one.remarks)

    def _against(self, run: MeasuredRun, role: Role) -> tuple[Walk, MeasuredRun]:
        measure = dataclasses.replace(run.measure, role=role, ranks=len(run.trial.ranks))
        taken = max(step.number for step in run.measure.read("steps"))
        trial = self._runs.measured(measure, taken if "cut" in run.remarks else None)
        one = MeasuredRun(trial, measure)
        pairs = zip(one.steps(), run.steps(), strict=False)
        walked = divergence.walk(pairs, needs_equal_inputs=True)
        failure = next((f.message.partition("\n")[0] for f in trial.findings if f.severity == "error"), trial.outcome)
        if not walked.stop and walked.steps < taken:
            ending = (
                "one process took fewer steps"
                if trial.ok
                else f"one process did not get that far ({failure.rstrip('.')})"
            )
            walked.stop = one.remarks.get("cut") or run.remarks.get("cut") or ending
        return walked, one


def _not_compared(walked: Walk) -> str:
    if walked.steps:
        return f"The numbers were compared up to step {walked.steps:,} only, since {walked.stop}."
    return f"The numbers were not compared with those of one process, since {walked.stop}."
