"""Holds two runs' steps against each other, and finds where they first part.

Rounding grows from step to step, above all under Adam. So a difference counts only where it is sudden.
"""

import array
import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from ddp_notebook._protocol.measures import BUCKETS, Loss, MeasuredStep, Sums
from ddp_notebook._results.comparison import Point, Quantity

Ranks = Sequence[MeasuredStep]  # one step, on each rank
_SUDDEN = 10  # times the largest distance of the last few steps
_BLURRED = 50  # times the tolerance, past which rounding alone would hide a fault
_PLAIN_DESCENT = ("SGD", "ASGD")


@dataclass(frozen=True)
class Divergence:
    quantity: Quantity
    one: Ranks
    other: Ranks
    distances: Mapping[str, float] = field(default_factory=dict)  # furthest first
    factor: float | None = None  # from the first run's gradients to the other's, for all of `distances`

    @property
    def step(self) -> int:
        return self.one[0].number


@dataclass
class Walk:
    steps: int = 0
    divergence: Divergence | None = None
    hidden: Divergence | None = None  # a factor that clipping takes out again
    stop: str = ""  # why no more was compared
    points: list[Point] = field(default_factory=list)


def walk(pairs: Iterable[tuple[Ranks, Ranks]], *, needs_equal_inputs: bool) -> Walk:
    done, judge = Walk(), _Judge()
    for one, other in pairs:
        if not done.divergence:
            one = (_named_alike(one[0], other[0]), *one[1:])
            if needs_equal_inputs and (stop := _unmatched(one, other, is_first=not done.steps)):
                done.stop = stop
                break
            found = judge.divergence(one, other)
            draws = {step.draws for step in (*one, *other)}
            if found and found.quantity != "lr" and needs_equal_inputs and len(draws) > 1:
                done.stop = "the code draws random numbers of its own, and one process cannot be given the ranks'"
                break
            if not found and judge.is_blurred:
                done.stop = "rounding had grown too large to tell a fault from it"
                break
            done.divergence, done.hidden = found, done.hidden or _hidden_by_clipping(one, other)
        if one[0].number > done.steps:
            done.points.append(Point(one[0].number, (loss(one), loss(other)), (_norm(one), _norm(other))))
        done.steps = one[0].number
    return done


def in_one_step(one: Ranks, other: Ranks) -> Divergence | None:
    """In the loss or the gradients of a module, whose loop is ours and so makes up for no loss that differs."""
    one = (_named_alike(one[0], other[0]), *one[1:])
    # A loss that is zero but for rounding, such as the mean of a norm's output, has no scale of its own.
    is_apart = abs(loss(one) - loss(other)) > tolerance(one[0]) * max(abs(loss(one)), _norm(one) / 100, 1e-7)
    if found := _Judge().in_gradients(one, other):
        return dataclasses.replace(found, quantity="loss" if is_apart else "gradient")
    return Divergence("loss", one, other) if is_apart else None


def weighted(steps: Ranks, weights: Sequence[float]) -> MeasuredStep:
    """Folding is linear, so this is the step that such a sum of their losses would give."""
    names = steps[0].gradients
    rows = sum(weight * _matrix(step.gradients, names) for weight, step in zip(weights, steps, strict=True))
    total = sum(weight * loss([step]) for weight, step in zip(weights, steps, strict=True))
    gradients = {name: array.array("f", row) for name, row in zip(names, torch.as_tensor(rows).tolist(), strict=True)}
    return dataclasses.replace(steps[0], losses=[Loss(total)], gradients=gradients)


def best_weights(whole: MeasuredStep, shares: Ranks) -> list[float]:
    """A loss may average over tokens or boxes, whose counts are not seen."""
    wanted, *columns = (
        torch.tensor([loss([step]), *_matrix(step.gradients, whole.gradients).flatten().tolist()]).nan_to_num(0, 0, 0)
        for step in (whole, *shares)
    )
    weights: list[float] = torch.linalg.lstsq(torch.stack(columns, 1), wanted[:, None]).solution[:, 0].tolist()
    return weights


def loss(ranks: Ranks) -> float:
    return fmean(sum(each.value for each in step.losses) / (step.loss_scale or 1) for step in ranks)


def tolerance(step: MeasuredStep) -> float:
    """For a gradient's relative distance. On a GPU, cuDNN rounds to TF32."""
    return 5e-2 if step.is_rough else 1e-2 if step.is_on_a_gpu else 1e-3


def gap(one: float, other: float) -> float:
    if not (math.isfinite(one) and math.isfinite(other)):
        return 0.0 if math.isfinite(one) == math.isfinite(other) else math.inf
    return abs(one - other) / max(abs(one), abs(other), 1e-30)


def are_other_rates(one: Sequence[float], other: Sequence[float]) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) != len(other) or any(gap(*pair) > 1e-5 and abs(pair[0] - pair[1]) > 1e-14 for pair in pairs)


def start_distances(one: Ranks, other: Ranks) -> dict[str, float]:
    """Between the weights before the step."""
    return distances(_named_alike(one[0], other[0]).start, other[0].start)


def adds_up(whole: Sums, parts: Sequence[Sums], within: float) -> bool:
    """Ranks may also hold the same part, or each the whole."""

    def is_near(some: Iterable[Sums]) -> bool:
        columns = zip(whole, zip(*some, strict=True), strict=True)
        return all(gap(total, sum(column)) <= within for total, column in columns)

    return is_near(parts) or is_near(set(parts)) or all(is_near([part]) for part in parts)


def distances(one: Mapping[str, Any], other: Mapping[str, Any], floor: float = 1e-2) -> dict[str, float]:
    """A tensor that is zero but for rounding has no scale of its own, and is held against `floor` times the largest."""
    if not (names := [name for name in one if name in other]):
        return {}
    ones, others = _matrix(one, names), _matrix(other, names)
    sizes = torch.maximum(ones.norm(dim=1), others.norm(dim=1))
    scale = sizes.clamp(min=max(float(sizes.nan_to_num(0, 0).max()) * floor, 1e-30))
    apart = ((ones - others).norm(dim=1) / scale).nan_to_num(math.inf, math.inf)
    apart[~(ones.isfinite().all(1) | others.isfinite().all(1))] = 0
    return dict(sorted(zip(names, apart.tolist(), strict=True), key=lambda entry: -entry[1]))


def _matrix(folded: Mapping[str, Any], names: Iterable[str]) -> torch.Tensor:
    rows = bytearray().join(folded[name] for name in names)
    return (torch.frombuffer(rows, dtype=torch.float32) if rows else torch.zeros(0)).view(-1, BUCKETS).double()


def _norm(ranks: Ranks) -> float:
    """Before any clipping."""
    step = ranks[0]
    return step.clipping[0] if step.clipping else float(_matrix(step.gradients, step.gradients).norm())


def _named_alike(step: MeasuredStep, other: MeasuredStep) -> MeasuredStep:
    """One run may find the model inside a holder, such as an EMA's, and the other inside DDP."""
    if not step.weights or len(step.weights) != len(other.weights) or step.weights.keys() == other.weights.keys():
        return step
    own, theirs = (next(iter(each.weights)).split(".") for each in (step, other))
    while own and theirs and own[-1] == theirs[-1]:
        own, theirs = own[:-1], theirs[:-1]
    old, new = ("".join(f"{part}." for part in parts) for parts in (own, theirs))
    renamed: dict[str, Any] = {
        part: {new + name.removeprefix(old): value for name, value in getattr(step, part).items()}
        for part in ("start", "weights", "gradients", "buffers", "layers")
    }
    return dataclasses.replace(step, **renamed)


def _unmatched(one: Ranks, other: Ranks, *, is_first: bool) -> str:
    whole = one[0]
    if whole.number != other[0].number:
        return "a scaler skipped other steps in one process than on the ranks"
    if whole.weights.keys() != other[0].weights.keys():
        return "one process trains other parameters than the ranks do"
    if whole.start and is_first and max(start_distances(one, other).values(), default=0) > 1e-5:
        return "one process starts from other weights than the ranks do"
    if whole.is_collated_anew and whole.rows in (sum(step.rows for step in other), other[0].rows):
        return ""
    inputs = list(zip(*(step.inputs for step in other), strict=False))
    if len(inputs) == len(whole.inputs):
        is_fed_alike = all(adds_up(each, parts, 1e-4) for each, parts in zip(whole.inputs, inputs, strict=True))
    else:
        firsts = [step.first_input for step in other if step.first_input]
        is_fed_alike = bool(whole.first_input and firsts and adds_up(whole.first_input, firsts, 1e-4))
    if is_fed_alike and (whole.first_input or not whole.losses):
        return ""
    return (
        "one process could not be given the ranks' inputs together. That takes a DataLoader, or code that divides one "
        "batch by the world size"
    )


def _hidden_by_clipping(one: Ranks, other: Ranks) -> Divergence | None:
    if not (first := one[0].clipping) or not (second := other[0].clipping) or first[1] != second[1]:
        return None
    is_hidden = min(first[0], second[0]) > first[1] and gap(first[0], second[0]) > 0.2
    return Divergence("gradient", one, other, factor=second[0] / first[0]) if is_hidden else None


class _Judge:
    def __init__(self) -> None:
        self._recent: dict[str, collections.deque[float]] = collections.defaultdict(lambda: collections.deque(maxlen=4))
        self._weights: dict[str, Any] = {}
        self._others: dict[str, Any] = {}
        self.is_blurred = False

    def divergence(self, one: Ranks, other: Ranks) -> Divergence | None:
        if found := self.in_gradients(one, other):
            return found
        first, second = one[0], other[0]
        if are_other_rates(first.lr, second.lr):
            return Divergence("lr", one, other)
        noise = self._recent["gradient"][-1]
        moved = self._buffers(first, second, tolerance(first)) | self._updates(first, second, noise)
        return Divergence("weights", one, other, moved) if moved else None

    def in_gradients(self, one: Ranks, other: Ranks) -> Divergence | None:
        first, second = one[0], other[0]
        within, apart = tolerance(first), distances(first.gradients, second.gradients)
        worst, losses = max(apart.values(), default=0.0), gap(loss(one), loss(other))
        has_loss_jumped = self._jumps("loss", losses, within / 10)
        self.is_blurred = min(self._recent["gradient"] or [0]) > min(within * _BLURRED, 0.5)
        if self._jumps("gradient", worst, within):
            differing = {name: distance for name, distance in apart.items() if distance > within}
            factor = _factor(first, second, differing, within)
            # A unit that rounding tips over the kink of a ReLU changes a few gradients a little, and the loss not at
            # all.
            is_broad = len(differing) == len(apart) or worst > (2e-2 if first.number == 1 else 0.2)
            if has_loss_jumped or is_broad or (factor and gap(factor, 1) > 2e-2):
                return Divergence("loss" if losses > within / 10 else "gradient", one, other, differing, factor)
        return None

    def _jumps(self, what: str, distance: float, within: float) -> bool:
        has_jumped = distance > max(within, _SUDDEN * max(self._recent[what], default=0))
        self._recent[what].append(distance)
        return has_jumped

    def _buffers(self, first: MeasuredStep, second: MeasuredStep, within: float) -> dict[str, float]:
        apart = distances(first.buffers, second.buffers, floor=1e-3)
        has_jumped = self._jumps("buffers", max(apart.values(), default=0), within)
        return {name: distance for name, distance in apart.items() if distance > within} if has_jumped else {}

    def _updates(self, first: MeasuredStep, second: MeasuredStep, noise: float) -> dict[str, float]:
        """Adam makes a whole step of a gradient that is only rounding, so there only all parameters together count."""
        self._weights.update(first.start)
        self._others.update(second.start)
        names = [name for name in first.weights if name in self._weights and name in self._others]
        if not names:
            return {}
        now = _matrix(first.weights, names)
        update = now - _matrix(self._weights, names)
        errors = (_matrix(second.weights, names) - _matrix(self._others, names) - update).norm(dim=1)
        self._weights.update(first.weights)
        self._others.update(second.weights)
        errors = (errors - now.norm(dim=1) * (1e-2 if first.is_rough else 1e-5)).clamp(min=0)
        distance = float(errors.norm() / update.norm().clamp(min=1e-30))
        within = max(1e-2 if first.optimizer in _PLAIN_DESCENT else 0.2, _SUDDEN * noise)
        if not self._jumps("weights", distance, within):
            return {}
        apart = zip(names, (errors / update.norm(dim=1).clamp(min=1e-30)).tolist(), strict=True)
        return dict(sorted(((name, each) for name, each in apart if each > within), key=lambda entry: -entry[1]))


def _factor(first: MeasuredStep, second: MeasuredStep, names: Mapping[str, float], within: float) -> float | None:
    ones, others = _matrix(first.gradients, names), _matrix(second.gradients, names)
    factor = float((ones * others).sum() / ones.square().sum())
    return factor if (others - factor * ones).norm() <= within * others.norm() and factor > 0 else None
