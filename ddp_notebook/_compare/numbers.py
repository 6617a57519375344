"""Holds a module's first loss and gradients against the single device's, and finds out why they differ.

A cause counts as expected only when it accounts for the whole difference: the trials are run again with
dropout and BatchNorm switched off, and what remains must be a weighting of the shares' own gradients.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ddp_notebook._compare.loops import Parity
from ddp_notebook._compare.verdicts import Outcome
from ddp_notebook._findings import Finding
from ddp_notebook._results.comparison import Difference, Verdict
from ddp_notebook._results.trial import Trial

_LOSS = "the loss"
_MOST_NAMED = 6
_CAUSES = {
    "BatchNorm": (
        "BatchNorm normalises each share by its own statistics.",
        "For the whole batch's statistics under DDP, use nn.SyncBatchNorm.convert_sync_batchnorm(model).",
    ),
    "dropout": ("Dropout draws other masks for each share.", "Dropout needs no change."),
    "random numbers": (
        "The model draws random numbers, and other ones for each share, so nothing more could be compared.",
        "To compare exactly, switch the sampling off, as model.eval() often does.",
    ),
    "a summed loss": (
        "The loss is a sum over the rows, and the shares' gradients are averaged, so they are smaller by the number "
        "of shares.",
        "Average the loss over the rows, or multiply it by the number of shares.",
    ),
    "uneven shards": (
        "The shards are uneven: the shares' losses cover different numbers of rows or items, yet are averaged as "
        "equals.",
        "Give each share the same number of rows, or weight each share's loss by its count.",
    ),
}


@dataclass(frozen=True)
class Step:
    """A first step: a sketch of each parameter's gradient, and the loss as one more of them."""

    parts: Mapping[str, torch.Tensor]
    tolerance: float

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Step | None":
        """From each rank's value. Their gradients have been averaged already, and their losses have not."""
        if not values or not all(isinstance(value, dict) and value["metrics"]["losses"] for value in values):
            return None
        loss = sum(value["metrics"]["losses"][0] for value in values) / len(values)
        parts = {**values[0]["sketches"], _LOSS: torch.tensor([loss], dtype=torch.float64)}
        return cls(parts, values[0]["tolerance"])

    @property
    def loss(self) -> float:
        return self.parts[_LOSS].item()

    def apart_from(self, other: "Step") -> dict[str, float]:
        """What differs beyond tolerance, with its relative distance, furthest first."""
        sizes = [part.norm().item() for name, part in self.parts.items() if name != _LOSS]
        # A gradient that is zero but for rounding, such as a bias before a norm, has no scale of its own.
        floor = max([*sizes, 1e-30]) * 1e-2
        distances = {
            name: (part - other.parts[name]).norm().item() / max(part.norm().item(), floor)
            if name in other.parts
            else math.inf
            for name, part in self.parts.items()
            if name not in other.parts or not torch.allclose(part, other.parts[name], rtol=0, atol=0, equal_nan=True)
        }
        beyond = {name: distance for name, distance in distances.items() if not distance <= self.tolerance}
        return dict(sorted(beyond.items(), key=lambda entry: -entry[1]))


def add_to(outcome: Outcome, trials: Mapping[str, Trial], calm: Callable[[str, int], Trial]) -> Outcome:
    """`calm(strategy, nprocs)` measures again with dropout and BatchNorm switched off."""
    name, row = outcome.row.name, outcome.row
    step, single = _step(trials[name]), _step(trials["single"])
    if step is None or row.verdict != "passed":
        return outcome
    row = dataclasses.replace(row, loss=step.loss)
    if name == "single" or single is None:
        return Outcome(row, outcome.findings)
    differences = single.apart_from(step)
    if not differences:
        return Outcome(dataclasses.replace(row, gradients="the same"), outcome.findings)
    nprocs = len(trials[name].ranks)
    causes, unexplained = _causes(name, calm("single", nprocs), calm(name, nprocs))
    verdict: Verdict
    if unexplained is None:
        verdict, why = "undecided", "the runs that would explain the difference failed"
        finding = _finding("undecided", differences, single, f"The cause is unknown: {why}.", "Compare in eval mode.")
    elif unexplained or not causes:
        verdict, why = "failed", "an unexplained difference"
        finding = _unexplained(unexplained or differences, single, causes)
    else:
        verdict, why = "differs", f"expected from {' and '.join(causes)}"
        reasons, fixes = zip(*(_CAUSES[cause] for cause in causes), strict=True)
        finding = _finding("expected-difference", differences, single, "\n".join(reasons), " ".join(fixes))
    counted = f"{len(differences.keys() - {_LOSS})} of {len(single.parts) - 1} differ"
    row = dataclasses.replace(
        row, verdict=verdict, reason="; ".join(filter(None, (row.reason, why))), gradients=counted
    )
    return Outcome(row, (*outcome.findings, finding))


def parity(trials: Mapping[str, Trial], outcomes: Mapping[str, Outcome]) -> Parity:
    steps = min((trial.steps for name, trial in trials.items() if outcomes[name].row.verdict != "skipped"), default=0)
    single, ddp = _step(trials["single"]), _step(trials["ddp"])
    if not single or not ddp or not (differences := single.apart_from(ddp)):
        return Parity(steps)
    return Parity(steps, Difference(1, "loss" if _LOSS in differences else "gradient"))


def _step(trial: Trial) -> Step | None:
    ranks = trial.ranks if trial.strategy == "ddp" else trial.ranks[:1]
    return Step.of([rank.value for rank in ranks]) if trial.outcome == "finished" else None


def _causes(strategy: str, single: Trial, parallel: Trial) -> tuple[list[str], dict[str, float] | None]:
    """The expected causes, and the differences that they leave. None where that could not be measured."""
    whole, split = _step(single), _step(parallel)
    if whole is None or split is None:
        return [], None
    value = single.ranks[0].value
    causes, left = list(value["switched_off"]), whole.apart_from(split)
    if not left:
        return causes, {}
    if value["drew_random_numbers"]:
        return [*causes, "random numbers"], {}
    measured = value.get("shares", {}).get(strategy, [])
    shares = [step for share in measured if (step := Step.of([share]))]
    count, rows = len(shares), [share["rows"] for share in measured]
    if not shares or count < len(measured) or _mix(shares, [1 / count] * count).apart_from(split):
        return causes, left  # the parallel run did not even average its shares
    if not whole.apart_from(_mix(shares, [1.0] * count)):
        return [*causes, "a summed loss"], {}
    for weights in ([size / max(sum(rows), 1) for size in rows], _best_weights(whole, shares)):
        if min(weights) >= -1e-3 and abs(sum(weights) - 1) < 1e-2 and not whole.apart_from(_mix(shares, weights)):
            return [*causes, "uneven shards"], {}
    return causes, left


def _mix(shares: Sequence[Step], weights: Sequence[float]) -> Step:
    scale = torch.tensor(weights, dtype=torch.float64)
    parts = {name: scale @ torch.stack([share.parts[name] for share in shares]) for name in shares[0].parts}
    return Step(parts, shares[0].tolerance)


def _best_weights(whole: Step, shares: Sequence[Step]) -> list[float]:
    """A loss may average over tokens or boxes, whose counts we cannot see."""
    wanted, *columns = (torch.cat(list(step.parts.values())).nan_to_num(0, 0, 0) for step in (whole, *shares))
    weights: list[float] = torch.linalg.lstsq(torch.stack(columns, 1), wanted[:, None]).solution[:, 0].tolist()
    return weights


def _unexplained(differences: Mapping[str, float], single: Step, causes: Sequence[str]) -> Finding:
    ruled_out = f"They still differ with {' and '.join(causes)} switched off, and neither" if causes else "Neither"
    return _finding(
        "unexplained-difference",
        differences,
        single,
        f"{ruled_out} a summed loss nor uneven shards account for it.",
        "Look for a step that mixes rows, such as a mean over the batch, in-batch negatives or a layer without "
        "batch_first=True, and for an argument that is split wrongly.",
    )


def _finding(kind: str, differences: Mapping[str, float], single: Step, why: str, fix: str) -> Finding:
    names = [name for name in differences if name != _LOSS]
    gradients = [f"the gradients of {len(names)} of {len(single.parts) - 1} parameters"] if names else []
    what = " and ".join([_LOSS] * (_LOSS in differences) + gradients)
    width = max(map(len, names[:_MOST_NAMED]), default=0)
    table = "".join(f"\n    {name:{width}}  by {differences[name]:.1%}" for name in names[:_MOST_NAMED])
    more = f"\n    and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    expected = ", as expected" if kind == "expected-difference" else ""
    return Finding(
        kind,
        "error" if kind == "unexplained-difference" else "warning",
        f"{what} differ{'' if names else 's'} from the single device's{expected}.\n{why}{table}{more}",
        fix,
        paths=tuple(f"model.get_parameter({name!r})" for name in names),
    )
