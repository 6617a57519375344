"""Holds a training that is resumed from a checkpoint against the unbroken one that saved it."""

import dataclasses
import itertools

from ddp_notebook._compare import causes, divergence, verdicts
from ddp_notebook._compare.divergence import Ranks, gap
from ddp_notebook._compare.runs import MeasuredRun, Runs
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.measures import Measure
from ddp_notebook._results.comparison import Comparison, Difference, Row

_FIXES = {
    "the weights": "Keep every trained tensor in the model's state dict.",
    "the optimizer": "Save more than the weights (save_only_model, save_weights_only), and build no new optimizer "
    "after the load.",
    "the schedule": "Give the Trainer the scheduler, so that it is saved, and work out no rate from a counter of "
    "your own.",
    "the scaler": "Let the Trainer own the GradScaler, or save its state_dict() with the checkpoint.",
    "the random state": "Seed each step from its number and the rank, or save every rank's generators. The run is as "
    "good without that, but it is another run.",
    "the place in the data": "Save at the end of an epoch, or use a loader that keeps its place, such as torchdata's "
    "StatefulDataLoader. With Hugging Face, leave ignore_data_skip off.",
}


def compare(title: str, runs: Runs, folder: str, break_at: int, steps: int | None) -> Comparison:
    unbroken = Measure(folder, "unbroken", break_at=break_at)
    resumed = dataclasses.replace(unbroken, role="resumed")
    trials = {"unbroken": (whole := runs.measured(unbroken))}
    outcomes = {"unbroken": verdicts.of_run("unbroken", whole)}
    stop = ""
    if whole.outcome != "finished":
        stop = "the unbroken run did not finish"
    elif whole.steps <= break_at:
        stop = f"the training ended after {whole.steps} steps. Give a smaller resume_at"
    elif not unbroken.file("checkpoint").exists():
        stop = "no Lightning or Hugging Face Trainer trained, and only those can be resumed"
    walked, notes = divergence.Walk(), list[str]()
    if stop:
        undecided = Finding(
            "undecided", "warning", f"Nothing was resumed, since {stop}.", "Mend that, and compare again."
        )
        outcomes["resumed"] = verdicts.Outcome(Row("resumed", "undecided", "not run"), (undecided,))
    else:
        trials["resumed"] = runs.measured(resumed, whole.steps - break_at if steps else None)
        outcomes["resumed"] = outcome = verdicts.of_run("resumed", trials["resumed"])
        before, after = MeasuredRun(whole, unbroken), MeasuredRun(trials["resumed"], resumed)
        rest, again = (itertools.dropwhile(lambda step: step[0].number <= break_at, before.steps()) for _ in "12")
        walked = divergence.walk(zip(rest, after.steps(), strict=False), needs_equal_inputs=False)
        if found := walked.divergence:
            lacking = _left_out(next(again), next(after.steps()), found)
            finding = _finding(found, lacking, break_at)
            reason = f"it lacks {' and '.join(lacking)}" if lacking else "an unexplained difference"
            row = Row("resumed", "failed" if finding.severity == "error" else "differs", reason)
            outcomes["resumed"] = verdicts.Outcome(row, (*outcome.findings, finding))
        elif walked.steps < whole.steps and outcome.row.verdict == "passed":
            notes.append(f"The numbers were compared up to step {max(walked.steps, break_at)} only.")
    rows = tuple(
        dataclasses.replace(o.row, steps=trials[n].steps if n in trials else None) for n, o in outcomes.items()
    )
    first = walked.divergence and Difference(walked.divergence.step, walked.divergence.quantity)
    compared = max(walked.steps - break_at, 0)
    told = f"parts from the unbroken run in step {first.step}" if first else f"agrees for {compared} steps"
    summary = f"{title}, resumed after step {break_at}, {told if compared else 'could not be compared'}"
    return Comparison(
        title,
        trials,
        verdicts.findings(outcomes),
        summary,
        rows,
        steps=compared,
        first_difference=first or None,
        notes=tuple(notes),
        _points=tuple(walked.points),
    )


def _left_out(unbroken: Ranks, resumed: Ranks, found: divergence.Divergence) -> dict[str, str]:
    """By the first step after the break: each thing, and the ranks that lack it."""
    pairs = list(zip(unbroken, resumed, strict=True))
    is_misplaced = [one.inputs != other.inputs for one, other in pairs]
    signs = {
        "the weights": [max(divergence.distances(unbroken[0].start, resumed[0].start).values(), default=0) > 1e-6]
        * len(pairs),
        "the optimizer": [
            len(one.state) != len(other.state) or max(map(gap, one.state, other.state), default=0) > 1e-5
            for one, other in pairs
        ],
        "the schedule": [one.lr != other.lr or found.quantity == "lr" for one, other in pairs],
        "the scaler": [one.loss_scale != other.loss_scale for one, other in pairs],
        "the random state": [
            found.quantity == "loss" and bool(other.draws) and one.random_start != other.random_start
            for one, other in zip(found.one, found.other, strict=True)
        ],
        "the place in the data": [
            is_lost or (one.inputs != other.inputs and not other.draws)
            for is_lost, one, other in zip(is_misplaced, found.one, found.other, strict=True)
        ],
    }
    return {
        name: "" if all(by_rank) else f" of {name_ranks(rank for rank, lacks in enumerate(by_rank) if lacks)}"
        for name, by_rank in signs.items()
        if any(by_rank)
    }


def _finding(found: divergence.Divergence, lacking: dict[str, str], break_at: int) -> Finding:
    listed = ", ".join(f"{name}{ranks}" for name, ranks in lacking.items())
    why = f"The checkpoint of step {break_at} did not bring back {listed}." if lacking else "The cause is unknown."
    is_expected = list(lacking) == ["the random state"]
    return Finding(
        "expected-difference" if is_expected else "explained-difference" if lacking else "unexplained-difference",
        "warning" if is_expected else "error",
        f"the {causes.WHAT[found.quantity]} from the unbroken run's in step {found.step}.\n{why}"
        f"{causes.table(found.distances) if not lacking else ''}",
        " ".join(map(_FIXES.__getitem__, lacking)) or "Look for state in plain attributes, which no checkpoint holds.",
        locations=found.other[0].frames[:4],
    )
