"""The result of running one target on a single device, under DP and under DDP."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ddp_notebook import _json
from ddp_notebook._files.changes import Files
from ddp_notebook._findings import Finding
from ddp_notebook._results import files as undoing
from ddp_notebook._results.base import Result
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial

Verdict = Literal["passed", "failed", "differs", "undecided", "skipped"]
Quantity = Literal["loss", "gradient", "lr", "weights"]


@dataclass(frozen=True)
class Difference:
    """Where two runs first part. Within a step, the quantities come in the order in which they are listed above."""

    step: int  # from 1
    quantity: Quantity


@dataclass(frozen=True)
class Point:
    """One step in the plot. Each pair starts with the run that the other is held against."""

    step: int
    losses: tuple[float, float]
    norms: tuple[float, float]  # of the gradients, before any clipping


@dataclass(frozen=True)
class Row:
    """One line of the table. `differs` is for a difference with an expected cause; an unexplained one has `failed`."""

    name: str  # `single`, `dp`, `ddp` or `spawn`
    verdict: Verdict
    reason: str = ""
    loss: float | None = None  # of the first step, for a module
    gradients: str = ""  # how they compare with the single device's, in a few words
    steps: int | None = None


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """What `compare` found: a row and a trial for each strategy, and the findings of them all."""

    saved_as = "comparison"

    target: str
    trials: Mapping[str, Trial]
    findings: tuple[Finding, ...] = ()
    summary: str = ""  # `model works on one device and under DDP, and fails under DP`
    rows: tuple[Row, ...] = ()
    spawn: Report | None = None
    _origin: Any = field(default=None, compare=False, metadata=_json.UNSAVED)  # for `reproduce`
    steps: int = 0  # that were compared; 0 if the runs cannot be, and then `notes` say why
    first_difference: Difference | None = None
    notes: tuple[str, ...] = ()
    _points: tuple[Point, ...] = ()

    @property
    def _gaps(self) -> tuple[str, ...]:
        watched = (trial for name, trial in self.trials.items() if name not in ("single", "dp"))
        return tuple(dict.fromkeys(gap for trial in watched for gap in trial._gaps))

    def undo(self) -> None:
        """Put back the files that the DDP run changed. Those of the other runs were put back before it."""
        undoing.undo_for_the_user(self.trials["ddp"].files if "ddp" in self.trials else Files())
