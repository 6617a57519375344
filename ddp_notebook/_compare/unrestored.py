"""Names what a checkpoint did not bring back, by how the runs stand just after the break."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ddp_notebook._compare import causes, divergence
from ddp_notebook._compare.divergence import Divergence, Ranks, gap
from ddp_notebook._compare.runs import MeasuredRun
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.measures import MeasuredStep, ScheduleForecast

Lacking = dict[str, str]  # each thing, and words for the ranks that lack it
_RANDOM, _PLACE = "the random state", "the place in the data"
_FIXES = {
    "the weights": "Save the model's whole state_dict(), with its buffers, and load it with strict=True.",
    "the optimizer": "Save the optimizer's state_dict() and load it on every rank, and build no new optimizer after "
    "that. With a Trainer, save more than the weights (save_only_model, save_weights_only).",
    "the schedule": "Save and load the scheduler's state_dict(), or the count that the rate is worked out from. Build "
    "the scheduler before you load the optimizer. A Trainer saves the scheduler that it is given.",
    "the scaler": "Save and load the GradScaler's state_dict(), or let the Trainer own it.",
    _RANDOM: "Seed each step from its number and the rank, or save and load every rank's own generators. Seed "
    "what is drawn once at the start, such as a split of the data.",
    _PLACE: "Go on with the epoch and the batch after those that were saved, and give the sampler that epoch. Batches "
    "that are drawn or shuffled at random need their generator back too. torchdata's StatefulDataLoader keeps its "
    "place. With Hugging Face, leave ignore_data_skip off.",
}


@dataclass(frozen=True)
class Break:
    unbroken: MeasuredRun
    resumed: MeasuredRun
    step: int
    has_forecast: bool  # the unbroken run's is from this step

    def pairs(self) -> Iterator[tuple[Ranks, Ranks]]:
        rest = itertools.dropwhile(lambda ranks: ranks[0].number <= self.step, self.unbroken.steps())
        return zip(rest, self.resumed.steps(), strict=False)

    def lacking_on_other_ranks(self) -> Lacking:
        """Batches, rates and shards all change with the number of ranks."""
        firsts = self._firsts()
        empty = [[_is_emptied(one[0], step) for step in other] for one, other in firsts]
        weights = any(not starts_alike(one, other) for one, other in firsts)
        return _named({"the weights": [weights], "the optimizer": list(map(any, zip(*empty, strict=True)))})

    def lacking(self, found: Divergence | None) -> Lacking:
        """Where the runs have not parted, only what is sure to differ."""
        firsts = self._firsts()
        by_rank = [[(one[rank], other[rank]) for one, other in firsts] for rank in range(len(firsts[0][0]))]
        forecasts = [self._forecasts(rank) for rank in range(len(by_rank))]
        buffers = found and found.step == firsts[0][0][0].number and found.distances.keys() & found.one[0].buffers
        misfed = enumerate(zip(*self._misfed(found) or (), strict=True))
        fed = [self._feeding(rank, one, other, has_parted=bool(found)) for rank, (one, other) in misfed]
        weights = any(not starts_alike(one, other) for one, other in firsts) or (buffers and not any(fed))
        is_lost = _has_other_state if found else _is_emptied
        return _named(
            {
                "the weights": [
                    bool(found and (weights or any(gap(one.size, other.size) > 1e-6 for one, other in pairs)))
                    for pairs in by_rank
                ],
                "the optimizer": [any(itertools.starmap(is_lost, pairs)) for pairs in by_rank],
                "the schedule": [
                    any(divergence.are_other_rates(one[0].lr, other[0].lr) for one, other in self.pairs())
                    or _has_other_rates_ahead(*forecasts[0])
                ],
                "the scaler": [
                    one.scaler != other.scaler or pairs[0][0].loss_scale != pairs[0][1].loss_scale
                    for (one, other), pairs in zip(forecasts, by_rank, strict=True)
                ],
                _RANDOM: [_RANDOM in each for each in fed],
                _PLACE: [_PLACE in each for each in fed],
            }
        )

    def has_one_random_state(self) -> bool:
        """On all ranks, of a generator that was each rank's own before."""
        one, other = self._firsts()[0]
        before, after = (zip(*(step.random_start for step in ranks), strict=False) for ranks in (one, other))
        shared = (len(set(own)) > 1 and len(set(now)) == 1 for own, now in zip(before, after, strict=False))
        return any(is_shared for at, is_shared in enumerate(shared) if at in (one[0].generators or {at}))

    def repetition(self, found: Divergence | None) -> str:
        for rank, (one, other) in enumerate(zip(*self._misfed(found) or (), strict=True)):
            if one.inputs != other.inputs and (step := self._repeated_step(rank, other)):
                return f" In step {one.number}, rank {rank} trains again on the batch of step {step}."
        return ""

    def _firsts(self) -> list[tuple[Ranks, Ranks]]:
        """A pair for each optimizer."""
        pairs = self.pairs()
        first = next(pairs)
        return [first, *itertools.takewhile(lambda pair: pair[0][0].number == first[0][0].number, pairs)]

    def _forecasts(self, rank: int) -> tuple[ScheduleForecast, ScheduleForecast]:
        one, other = ([*run.measure.read("forecast", rank)] for run in (self.unbroken, self.resumed))
        return (one[-1], other[-1]) if one and other and self.has_forecast else (ScheduleForecast((), {}),) * 2

    def _misfed(self, found: Divergence | None) -> tuple[Ranks, Ranks] | None:
        """The first step with other inputs, unless the runs part sooner. Other inputs need not move the numbers."""
        for one, other in self.pairs():
            if any(own.inputs != now.inputs for own, now in zip(one, other, strict=True)):
                return one, other
            if found and one[0].number >= found.step:
                return one, other
        return None

    def _repeated_step(self, rank: int, step: MeasuredStep) -> int:
        """One from before the break that had these inputs, or 0."""
        earlier = itertools.takewhile(lambda ranks: ranks[0].number <= self.step, self.unbroken.steps())
        return next((ranks[0].number for ranks in earlier if ranks[rank].inputs == step.inputs), 0)

    def _feeding(self, rank: int, one: MeasuredStep, other: MeasuredStep, *, has_parted: bool) -> set[str]:
        """Whether this rank's inputs or draws are others, and why."""
        states = enumerate(zip(one.random_start, other.random_start, strict=False))
        moved = {at for at, (own, now) in states if own != now}
        random = {_RANDOM} if moved & one.generators else set()
        if one.inputs == other.inputs:
            return random if has_parted else set()
        if one.indices and other.indices and one.indices != other.indices:
            return random | {_PLACE}
        if one.indices and other.indices and moved:  # the same samples, augmented otherwise
            return {_RANDOM} if has_parted else set()
        return random | {_PLACE} if self._repeated_step(rank, other) or (has_parted and not random) else random


def starts_alike(one: Ranks, other: Ranks) -> bool:
    return max(divergence.start_distances(one, other).values(), default=0) <= 1e-6


def finding(at: Break, lacking: Lacking, found: Divergence | None, opening: str = "") -> Finding:
    """Its message goes on from the place where it showed."""
    listed = ", ".join(f"{name}{ranks}" for name, ranks in lacking.items())
    why = f"The checkpoint of step {at.step} did not bring back {listed}." if lacking else "The cause is unknown."
    fix = " ".join(map(_FIXES.__getitem__, lacking)) or "Look for state in plain attributes, which no checkpoint holds."
    harmless = {_RANDOM, "the scaler"} if found else {_RANDOM, "the schedule", "the scaler"}
    why += at.repetition(found) if _PLACE in lacking else ""
    is_expected = bool(lacking) and lacking.keys() <= harmless
    if _RANDOM in lacking and at.has_one_random_state():
        why += " All ranks restore one random state, where each had its own, so they now draw the same numbers."
        is_expected = False
    elif is_expected and found:
        fix += " The run is as good without that, but it is another run."
    if found:
        opening = f"the {causes.WHAT[found.quantity]} from the unbroken run's in step {found.step}"
        why += "" if lacking else causes.table(found.distances)
    return Finding(
        "expected-difference" if is_expected else "explained-difference" if lacking else "unexplained-difference",
        "warning" if is_expected else "error",
        f"{opening or 'the numbers agree so far, but may differ later'}.\n{why}",
        fix,
        locations=next(at.resumed.steps())[0].frames[:4],
    )


def _named(signs: dict[str, list[bool]]) -> Lacking:
    return {
        name: "" if all(by_rank) else f" of {name_ranks(rank for rank, lacks in enumerate(by_rank) if lacks)}"
        for name, by_rank in signs.items()
        if any(by_rank)
    }


def _is_emptied(one: MeasuredStep, other: MeasuredStep) -> bool:
    return any(one.state) and not any(other.state)


def _has_other_state(one: MeasuredStep, other: MeasuredStep) -> bool:
    return len(one.state) != len(other.state) or max(map(gap, one.state, other.state), default=0) > 1e-5


def _has_other_rates_ahead(one: ScheduleForecast, other: ScheduleForecast) -> bool:
    """A resumed run may build other schedulers, as when it leaves out a warm-up that is over."""
    pairs = zip(one.rates, other.rates, strict=True) if len(one.rates) == len(other.rates) else ()
    return any(divergence.are_other_rates(own[: len(now)], now[: len(own)]) for own, now in pairs)
