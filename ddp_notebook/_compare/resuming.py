"""Holds a training that is resumed from a checkpoint against the unbroken one that saved it."""

import dataclasses
import os
import re
from dataclasses import dataclass, field

from ddp_notebook._compare import divergence, unrestored, verdicts
from ddp_notebook._compare.divergence import Walk
from ddp_notebook._compare.runs import MeasuredRun, Runs
from ddp_notebook._compare.unrestored import Break
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.measures import CaughtSave, Measure
from ddp_notebook._results.comparison import Comparison, Difference, Row

_SAVE_SOONER = (
    "Have it save more often, or give resume_at a step at which it saves, with steps beyond that. Its checkpoint "
    "must be a file on this machine."
)
_MAKE_IT_LOAD = (
    'Give what makes it resume, as in resume_args=["--resume", "last.pt"] (--resume-args) for a script, or '
    'resume_args={"resume": True} for a function. If it looks for another file, give resume_at a step at which it '
    "saves that one. If it prefers an earlier checkpoint of yours, give it an empty folder to save in."
)


class _NotResumed(Exception):
    """With why, and the way out."""


@dataclass
class _Judged:
    step: int  # after which the run was resumed
    told: str = ""  # for the headline, once it has been resumed
    walked: Walk = field(default_factory=Walk)
    finding: Finding | None = None
    reason: str = ""
    notes: list[str] = field(default_factory=list)


def compare(title: str, runs: Runs, measure: Measure, steps: int | None) -> tuple[Comparison, int, bool]:
    """Also the step after which the run was resumed, and whether that was from a save by its own code."""
    unbroken, judged = MeasuredRun(runs.measured(measure), measure), _Judged(measure.break_at)
    trials = {"unbroken": unbroken.trial}
    try:
        save = _save_of(unbroken)
        judged.step, measure = save.step, dataclasses.replace(measure, role="resumed")
        trials["resumed"] = runs.measured(measure, steps and steps - save.step)
        if save.paths and save.is_sure:
            judged.notes.append(f"The unbroken run saved {_shown(save.paths[0])} after step {save.step}.")
        _judge(judged, unbroken, MeasuredRun(trials["resumed"], measure), save)
    except _NotResumed as refusal:
        why, fix = refusal.args
        judged.finding = Finding("undecided", "warning", f"nothing was compared, since {why}.", fix)
        judged.reason = why
    outcomes = {name: verdicts.of_run(name, trial) for name, trial in trials.items()}
    if unbroken.trial.outcome == "finished" and not unbroken.trial.steps:
        outcomes["unbroken"] = verdicts.Outcome(Row("unbroken", "undecided", "it took no step"))
    outcomes["resumed"] = _with(outcomes.get("resumed", verdicts.Outcome(Row("resumed", "passed"))), judged)
    rows = [dataclasses.replace(o.row, steps=trials[n].steps if n in trials else None) for n, o in outcomes.items()]
    found = judged.walked.divergence
    comparison = Comparison(
        title,
        trials,
        verdicts.findings(outcomes),
        f"{title}, resumed after step {judged.step}, {judged.told}" if judged.told else f"{title} was not resumed",
        tuple(rows),
        steps=max(judged.walked.steps - judged.step, 0),
        first_difference=Difference(found.step, found.quantity) if found else None,
        notes=tuple(judged.notes),
        _points=tuple(judged.walked.points),
    )
    return comparison, judged.step, not unbroken.measure.file("checkpoint").exists()


def _save_of(unbroken: MeasuredRun) -> CaughtSave:
    trial, break_at = unbroken.trial, unbroken.measure.break_at
    if trial.outcome != "finished":
        raise _NotResumed("the unbroken run did not finish", "Mend that, and compare again.")
    if trial.steps <= break_at:
        raise _NotResumed(
            f"the training ended after {trial.steps} steps",
            "Give a smaller resume_at. "
            * (trial.steps > 1)
            + "If it went on from a checkpoint of yours that is near its end, let it train for longer, or give it an "
            "empty folder to save in.",
        )
    save: CaughtSave | None = next(unbroken.measure.read("save"), None)
    if save is None and "cut" in unbroken.remarks:
        raise _NotResumed(
            f"no checkpoint was seen before this ended the measuring: {unbroken.remarks['cut']}", _SAVE_SOONER
        )
    if save is None:
        raise _never_saved(unbroken)
    return save


def _never_saved(unbroken: MeasuredRun) -> _NotResumed:
    first, last = unbroken.measure.break_at, unbroken.trial.steps
    return _NotResumed(f"it saved no checkpoint between the end of step {first} and step {last}", _SAVE_SOONER)


def _judge(judged: _Judged, unbroken: MeasuredRun, resumed: MeasuredRun, save: CaughtSave) -> None:
    trial, ranks = resumed.trial, len(resumed.trial.ranks)
    if next(resumed.steps(), None) is None:
        if not save.is_sure and trial.outcome == "failed":
            judged.notes.append(f"No file was seen to hold the weights, from step {unbroken.measure.break_at} on.")
        if not trial.ok:
            judged.told = "fails" + f" on {ranks} ranks" * (ranks != len(unbroken.trial.ranks))
            return
        why = resumed.remarks.get("cut", "the resumed run took no step")
        raise _NotResumed(why, "See its log, and the step or the epoch at which it takes up the training.")
    judged.step = _resumed_after(unbroken, resumed, save)
    if judged.step != save.step:
        judged.notes.append(f"The resumed run did not read that. It went on from the weights of step {judged.step}.")
    at = Break(unbroken, resumed, judged.step, has_forecast=judged.step == save.step)
    if next(at.pairs(), None) is None:
        raise _NotResumed(unbroken.remarks.get("cut", "a scaler skipped every step after the break"), "Raise steps.")
    opening = ""
    if ranks != len(unbroken.trial.ranks):
        where = f"on {ranks} rank{'s' * (ranks > 1)}"
        lacking, opening = at.lacking_on_other_ranks(), f"{where}, it does not go on from where it was"
        judged.told = f"fails {where}" if lacking or not trial.ok else f"loads and trains {where}"
        judged.notes.append(
            "On another number of ranks the batches are others, so only loading and stepping are judged."
        )
    else:
        judged.walked = walked = divergence.walk(at.pairs(), needs_equal_inputs=False)
        lacking, found, count = at.lacking(walked.divergence), walked.divergence, walked.steps - judged.step
        agrees = f"agrees for {count} step{'s' * (count != 1)}" + ", and fails" * (not trial.ok)
        agrees += f", and lacks {', '.join(lacking)}" * bool(lacking)
        judged.told = f"first differs from the unbroken run in step {found.step}" if found else agrees
        if not found and walked.steps < unbroken.trial.steps:
            judged.notes.append(f"The numbers were compared up to step {walked.steps} only.")
    if lacking or judged.walked.divergence:
        judged.finding = unrestored.finding(at, lacking, judged.walked.divergence, opening)
        judged.reason = f"it lacks {', '.join(lacking)}" if lacking else "an unexplained difference"
    elif judged.step != save.step and _is_of_a_series(save):
        newest = _shown(save.paths[0])
        message = f"it goes on from step {judged.step}, though {newest} had been saved after step {save.step}."
        fix = "Choose the newest checkpoint by its number. As text, 9 comes after 10."
        judged.finding = Finding("expected-difference", "warning", message, fix)
        judged.reason = "it loads an older checkpoint"


def _is_of_a_series(save: CaughtSave) -> bool:
    """Otherwise it may be kept for another end, as the best weights are."""
    return [re.sub(r"\d+", "", path) for path in save.files].count(re.sub(r"\d+", "", save.paths[0])) > 1


def _resumed_after(unbroken: MeasuredRun, resumed: MeasuredRun, save: CaughtSave) -> int:
    """Unless it was seen to read the checkpoint, only its weights can tell."""
    if not save.paths or "read" in resumed.remarks:
        return save.step
    first = next(resumed.steps())
    alike = [
        ranks[0].number - 1
        for ranks in unbroken.steps()
        if ranks[0].number <= save.step + 1 and ranks[0].start.keys() & first[0].start
        if unrestored.starts_alike(ranks, first)
    ]
    if alike and alike[0]:
        return alike[-1]
    if not save.is_sure:
        raise _never_saved(unbroken)
    path = _shown(save.paths[0])
    why = f"the second run did not load {path}, which the first had saved after step {save.step}"
    raise _NotResumed(why, _MAKE_IT_LOAD)


def _with(outcome: verdicts.Outcome, judged: _Judged) -> verdicts.Outcome:
    if (finding := judged.finding) is None:
        return outcome
    row = outcome.row
    if finding.severity == "error":
        row = Row("resumed", "failed", judged.reason)
    elif row.verdict == "passed":
        row = Row("resumed", "undecided" if finding.kind == "undecided" else "differs", judged.reason)
    return verdicts.Outcome(row, (*outcome.findings, finding))


def _shown(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith(os.pardir) else relative
