"""`unsynced-metric`, and the `duplicate-data` of a padded validation set: numbers that are not what they seem."""

import math
from typing import Literal

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Inquiry
from ddp_notebook._diagnose.faults.divergence import ReplicaDivergence
from ddp_notebook._diagnose.faults.exceptions import Exceptions
from ddp_notebook._diagnose.faults.mismatch import CollectiveMismatch
from ddp_notebook._diagnose.faults.non_finite import NonFiniteNumbers
from ddp_notebook._diagnose.faults.separate_copies import SeparateCopies
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.events import Event

Matter = Literal["checkpoint", "schedule", "stop"]
_MATTERS = {"checkpoint": "which checkpoint is kept", "schedule": "the learning rate", "stop": "when training stops"}
_REDUCE = "Add up the metric's sum and its count over all ranks with dist.all_reduce, and decide by their ratio."
_FINE = "It is fine if one rank's share of the data is enough to decide by."


class Decided(Event, tag="Decided", frozen=True):
    """A value has decided something."""

    matter: Matter
    name: str
    number: int  # among this rank's decisions of this matter by this name
    value: float | None  # None when it is not known, but comes from a shard that was never reduced
    sites: tuple[int, ...]
    advice: str = ""  # a framework's


class Printed(Event, tag="Printed", frozen=True):
    """A number from this rank's share of a validation, after which nothing was reduced."""

    sites: tuple[int, ...]


class Padded(Event, tag="Padded", frozen=True):
    """A count of samples went into a sum over all ranks, with a DistributedSampler's padding in it."""

    counted: int
    size: int
    sites: tuple[int, ...]


class UnsyncedMetric(Collecting[Decided]):
    hears = (Decided,)
    yields_to = (NonFiniteNumbers, Exceptions, CollectiveMismatch, SeparateCopies, ReplicaDivergence)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        decisions: dict[tuple[str, str, int], dict[int, Decided]] = {}
        for rank, heard in enumerate(self.heard):
            for event in heard:
                decisions.setdefault((event.matter, event.name, event.number), {})[rank] = event
        found: dict[str, Finding] = {}
        for (_, name, _), by_rank in decisions.items():
            if name not in found and _is_unsynced([event.value for event in by_rank.values()]):
                found[name] = self._finding(by_rank)
        return list(found.values())

    def _finding(self, by_rank: dict[int, Decided]) -> Finding:
        rank, first = min(by_rank.items())
        stacks = [self.history.ranks[rank].at(site) for site in first.sites]
        frames = next(filter(None, stacks), ())
        if first.value is None:
            what, why = f"A value of {name_ranks(by_rank)} alone", "Validation was sharded, and nothing was reduced."
        else:
            rows = {each: (f"{event.value:.6g}",) for each, event in by_rank.items()}
            what, why = f"One rank's {first.name or 'metric'}", f"The ranks disagree on it:\n\n{wording.table(rows)}"
        return Finding(
            "unsynced-metric",
            "warning",
            f"{what} decides {_MATTERS[first.matter]}{wording.at(frames)}.{wording.quote(frames)}\n{why}",
            f"{first.advice or _REDUCE} {_FINE}",
            ranks=tuple(by_rank),
            locations=wording.locations(stacks),
        )


def _is_unsynced(values: list[float | None]) -> bool:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return None in values or (bool(known) and not math.isclose(min(known), max(known), rel_tol=1e-5, abs_tol=1e-8))


class PrintedShare(Collecting[Printed]):
    """Where every rank prints its own, nobody takes one for the whole."""

    hears = (Printed,)
    yields_to = (*UnsyncedMetric.yields_to, UnsyncedMetric)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        ranks = [rank for rank, heard in enumerate(self.heard) if heard]
        if len(ranks) != 1 or len(self.heard) < 2 or inquiry.outcome != "finished":
            return []
        stacks = [self.history.ranks[ranks[0]].at(site) for site in self.heard[ranks[0]][0].sites]
        return [
            Finding(
                "unsynced-metric",
                "warning",
                f"Rank {ranks[0]} alone prints a metric, from its own share of the data{wording.at(stacks[0])}."
                f"{wording.quote(stacks[0])}\nThe evaluation is divided between the ranks, and nothing was reduced, so "
                "the number leaves out the others' samples.",
                "Add up the metric's sum and its count over all ranks with dist.all_reduce, and print their ratio. It "
                "is fine if one rank's share is enough for an estimate.",
                ranks=tuple(ranks),
                locations=wording.locations(stacks),
            )
        ]


class CountedPadding(Collecting[Padded]):
    hears = (Padded,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        if not all(self.heard):  # a rank that has padding has left it out
            return []
        first = self.heard[0][0]
        stacks = [self.history.ranks[0].at(site) for site in first.sites]
        frames = next(filter(None, stacks), ())
        return [
            Finding(
                "duplicate-data",
                "warning",
                f"A metric counts {first.counted:,} samples of a data set of {first.size:,}{wording.at(frames)}."
                f"{wording.quote(frames)}\nDistributedSampler repeats samples so that every rank has as many, and the "
                "sum over the ranks counts the repeats.",
                "Evaluate with sampler=range(rank, len(dataset), world_size), which repeats nothing, and call "
                "model.module, since the ranks' batches may then differ in number. It is fine if an error of "
                f"up to {first.counted / first.size - 1:.1%} does not matter.",
                ranks=tuple(range(len(self.heard))),
                locations=wording.locations(stacks),
            )
        ]
