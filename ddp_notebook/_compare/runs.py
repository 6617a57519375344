"""The runs that a comparison asks for, and what a measured one leaves."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from ddp_notebook._compare.divergence import Ranks
from ddp_notebook._protocol.measures import Measure
from ddp_notebook._results.trial import Trial
from ddp_notebook._training.steps import Batch


class Runs(Protocol):
    @property
    def undoes(self) -> bool:
        """Whether even the DDP run's files are sure to be put back."""

    def plain(self, strategy: str) -> Trial: ...

    def measured(
        self, measure: Measure, steps: int | None = None, strategy: str = "ddp", batch: Batch | None = None
    ) -> Trial:
        """It puts its files back. `steps` ends it sooner than the caller asked, and `batch` replaces the arguments."""


@dataclass(frozen=True)
class MeasuredRun:
    trial: Trial
    measure: Measure

    @cached_property
    def remarks(self) -> dict[str, str]:
        return {sort: text for rank in self._processes for sort, text in self.measure.read("remarks", rank)}

    @property
    def switched_off(self) -> list[str]:
        """What was active, and would have made a row's result depend on its share."""
        return sorted(self.remarks.keys() & set(self.measure.switches_off))

    def steps(self) -> Iterator[Ranks]:
        steps = zip(*(self.measure.read("steps", rank) for rank in self._processes), strict=False)
        return map(_with_all_parts, steps) if self.measure.parts else steps

    def as_written(self, runs: Runs) -> Trial:
        """Its own trial, unless measuring has changed the run, or may have."""
        trial = self.trial
        loses_files = trial.strategy == "ddp" and trial.files and not runs.undoes
        is_changed = self.switched_off or "disturbed" in self.remarks or loses_files or trial.outcome == "failed"
        return runs.plain(trial.strategy) if is_changed and trial.outcome != "stopped" else trial

    @property
    def _processes(self) -> range:
        return range(len(self.trial.ranks) if self.trial.strategy == "ddp" else 1)


def _with_all_parts(ranks: Ranks) -> Ranks:
    joined: dict[str, Any] = {
        field: {name: folded for step in ranks for name, folded in getattr(step, field).items()}
        for field in ("start", "weights", "gradients")
    }
    return (replace(ranks[0], **joined), *ranks[1:])
