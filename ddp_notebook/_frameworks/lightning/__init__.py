"""Lightning's Trainer and modules, under both of its names."""

import ast
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from ddp_notebook._frameworks.base import (
    Budget,
    Checkpoint,
    Decisions,
    FirstBatch,
    Framework,
    Hyperparameters,
    Modules,
    Place,
)
from ddp_notebook._frameworks.lightning import budget as budgets
from ddp_notebook._frameworks.lightning import loggers, monitors, names, resuming, source, state
from ddp_notebook._frameworks.lightning import trainer as trainers
from ddp_notebook._results.origin import Mention, Origin, Words


class Lightning(Framework):
    packages = {"lightning": "lightning", "pytorch_lightning": "pytorch-lightning"}
    preloads = ("torchmetrics",)
    trainers = names.TRAINERS
    rank_readers = {"torchmetrics.utilities.prints": "LOCAL_RANK"}

    def hazards(self, imported: frozenset[str]) -> Iterator[tuple[str, str]]:
        if imported.issuperset(names.PACKAGES):
            yield (
                "Both lightning and pytorch_lightning are imported. The Trainer of one refuses the modules and "
                "callbacks of the other.",
                "Import everything from one of them.",
            )

    def holds_a_run(self, kind: type) -> bool:
        return loggers.has_a_run(kind)

    def without_runs(self) -> contextlib.AbstractContextManager[None]:
        return loggers.without_runs()

    def count_steps(self, budget: Budget, *, is_quiet: bool) -> None:
        budgets.install(budget)

    def tell_of_decisions(self, decisions: Decisions) -> None:
        monitors.install(decisions)

    def break_training(self, checkpoint: str, is_due: Callable[[], bool] | None) -> None:
        resuming.install(checkpoint, is_due)

    def source_for_resuming(self, code: str, step: int, *, is_resumed: bool) -> str | None:
        package = "pytorch_lightning" if "pytorch_lightning" in code else "lightning.pytorch"
        is_used = "lightning" in code and ".fit(" in code
        return resuming.source(package, step, is_resumed=is_resumed) if is_used else None

    def adapt(self, shipped: Sequence[Any], place: Place) -> None:
        for trainer in shipped:
            (trainers.join if place.has_peers else trainers.confine)(trainer, place)

    def outcome(self, trainer: Any) -> dict[str, Any]:
        return trainers.outcome(trainer)

    def first_batch(self, method: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> FirstBatch | None:
        return trainers.first_batch(method, args, kwargs) if method.__name__ == "fit" else None

    def modules(self, bases: Sequence[str]) -> Modules | None:
        if not names.package_among(bases):
            return None
        from ddp_notebook._frameworks.lightning import module  # it imports torch

        return module

    def metric_name(self, frame: FrameType) -> str:
        return trainers.metric_name(frame)

    def hyperparameters(self, obj: object) -> Hyperparameters | None:
        if not issubclass(type(obj), names.types_with_hparams()):
            return None
        entries = list(state.hparams(obj))
        return Hyperparameters(
            entries,
            f"For Lightning, yaml checks the hyperparameters ({len(entries)} here). Recent releases leave one that "
            "cannot be written out of hparams.yaml, with a warning.",
        )

    def checkpoint(self, obj: object) -> Checkpoint | None:
        return Checkpoint(state.checkpoint, state.contributors(obj)) if names.is_trainer(obj) else None

    def hyperparameters_source(self, target: Mention, operand: str) -> str:
        return source.hyperparameters(target, operand)

    def checkpoint_source(self, target: Mention, operand: str) -> str:
        return source.checkpoint(target, operand)

    def source_for_replicas(self, origin: Origin, words: Words) -> str:
        return source.for_replicas(origin, words)

    def source_for_ranks(self, origin: Origin, words: Words, place: Place) -> str:
        return source.for_ranks(origin, words, place)

    def spread(self, call: ast.Call, place: Place) -> bool:
        source.spread(call, place)
        return True
