"""The record that each framework fills in. Whatever a framework leaves out does not apply to it."""

import ast
import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType, MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from ddp_notebook._results.origin import Mention, Origin, Words

if TYPE_CHECKING:
    import torch

    from ddp_notebook._training.steps import Batch, TrainingLog

Explain = Callable[[], tuple[str, str]]  # why no step was taken, and the fix
Piece = tuple[str, Any]  # what to append to an object's name, and the value that it leads to
FirstBatch = tuple["torch.nn.Module", tuple[Any, ...], Mapping[str, Any]]
Wrap = Callable[["torch.nn.Module", str], "torch.nn.Module"]  # DataParallel, whose replicas run the named method


class Unavailable(Exception):
    """The message says why there is nothing to check, and what to do."""


class Place(NamedTuple):
    """Where a rank runs."""

    device: "torch.device"
    has_peers: bool
    per_node: int
    nodes: int


class Budget(Protocol):
    """What a Trainer is told of `steps=`, and may say back."""

    limit: int | None

    def training(self, trainer: object, explain_idleness: Explain) -> contextlib.AbstractContextManager[None]:
        """Inside, the Trainer asks `ends_epoch` after each step. `explain_idleness` is asked if it takes none."""

    def ends_epoch(self) -> bool:
        """Whether it must now evaluate, save and end its epoch. It raises where the trial is to stop at this step."""

    def run_epoch(self, epoch: Callable[[], object]) -> bool:
        """False if the epoch was left for want of steps. The Trainer must then end its training."""

    def stop_trainer(self) -> None:
        """For a Trainer that ends its training early, with no `run_epoch`. Nothing that follows it will run."""


class Decisions(NamedTuple):
    """Hears of the metrics that a framework goes by."""

    logged: Callable[[str, bool], object]  # and whether it is to be reduced over the ranks
    steered: Callable[[str], object]  # a callback sets this flag, by which the Trainer stops, saves, evaluates or logs
    decided: Callable[[Literal["checkpoint", "schedule", "stop"], str, Any, str], object]  # a name, its value, advice


class Modules(Protocol):
    """How a framework's own kind of module is trained on one batch."""

    def as_batch(self, batch: "Batch") -> "Batch": ...

    def train(
        self,
        module: Any,
        batch: "Batch",
        device: "torch.device",
        count: int,
        *,
        ddp: bool = False,
        wrap: Wrap | None = None,
    ) -> "TrainingLog": ...


class Hyperparameters(NamedTuple):
    entries: list[tuple[str, Any, Any]]  # the way to each one's mapping, its key, and its value
    note: str


class Checkpoint(NamedTuple):
    sections: Callable[[Any], list[Piece]]  # given the object, it runs the user's hooks; it may raise `Unavailable`
    contributors: list[Piece]  # the objects that have such hooks


class Framework:
    """A class is named as `module:Class`, so that nothing imports a framework that the user has not."""

    packages: Mapping[str, str]  # the distribution of each top-level module
    preloads: tuple[str, ...] = ()  # other slow modules that it brings, which a template may import for all ranks
    companions: tuple[str, ...] = ()  # modules that it needs in order to train, and does not depend on

    trainers: tuple[str, ...] = ()
    launchers: tuple[str, ...] = ()  # they settle on a world size when they are built, and cannot be told otherwise
    settings: tuple[str, ...] = ()  # other objects that remember being built in a process with no peers

    # The modules whose `rank_zero_only` reads a variable once, on import.
    rank_readers: Mapping[str, str] = MappingProxyType({})
    # Classes that stay a batch ahead of the loop, each with the attribute that is true at their last.
    loaders_that_read_ahead: Mapping[str, str] = MappingProxyType({})

    def hazards(self, imported: frozenset[str]) -> Iterable[tuple[str, str]]:
        """Messages for `environment`, each with its fix."""
        return ()

    # Shipping.

    def stand_ins(self, trainer: Any) -> dict[int, object]:
        """By id, what to ship in place of the parts that tie a Trainer to this process."""
        return {}

    def is_left_behind(self, path: str) -> bool:
        """Whether a path from a Trainer runs through one of those parts."""
        return False

    def holds_a_run(self, kind: type) -> bool:
        """Whether such an object is tied to a tracker's run."""
        return False

    def without_runs(self) -> contextlib.AbstractContextManager[None]:
        """Inside, those objects are pickled without a run."""
        return contextlib.nullcontext()

    # In a rank.

    def look_for_gpus_again(self) -> None:
        """Makes it forget which GPUs it saw while a template imported it."""

    def hear_of_gpu_features(self, on_feature: Callable[[str], None]) -> None:
        """Of what the code asks for and the framework would silently drop on the CPU."""

    def hear_of_device_choices(self, on_choice: Callable[[str], None]) -> None:
        """Of code that leaves it to the framework, which would take a GPU if there were one. It is given its name."""

    def count_steps(self, budget: Budget, *, is_quiet: bool) -> None:
        """Makes every Trainer keep to the budget. With `is_quiet`, it publishes nothing."""

    def tell_of_decisions(self, decisions: Decisions) -> None:
        """From now on, of each metric that picks a checkpoint or an end."""

    def break_training(self, checkpoint: str, is_due: Callable[[], bool] | None) -> None:
        """Makes the first training save `checkpoint` once that `is_due`. With None, it resumes from there instead."""

    def source_for_resuming(self, code: str, step: int, *, is_resumed: bool) -> str | None:
        """Plain code that does what `break_training` does, if `code` trains with this framework."""
        return None

    def use_the_ranks(self, *, may_spawn: bool) -> None:
        """Keeps objects that are built from now on from starting processes of their own, other than by `may_spawn`."""

    def adapt(self, shipped: Sequence[Any], place: Place) -> None:
        """Makes this framework's objects from the notebook take part in the trial."""

    def outcome(self, trainer: Any) -> dict[str, Any]:
        """A rank's value, after the Trainer has run."""
        return {}

    def first_batch(self, method: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> FirstBatch | None:
        """For a Trainer's method that trains: its model, and what that is first given."""
        return None

    def modules(self, bases: Sequence[str]) -> Modules | None:
        """For a module whose class has these bases, if it is of the framework's own kind."""
        return None

    def metric_name(self, frame: FrameType) -> str:
        """The name of the metric that this frame is reducing, if it is."""
        return ""

    # In a check.

    def hyperparameters(self, obj: object) -> Hyperparameters | None:
        """What the framework would write as YAML for this object."""
        return None

    def checkpoint(self, obj: object) -> Checkpoint | None:
        return None

    # In a reproduction. Each gives Python source, or nothing.

    def hyperparameters_source(self, target: Mention, operand: str) -> str:
        return ""

    def checkpoint_source(self, target: Mention, operand: str) -> str:
        """It writes checkpoint.pt."""
        return ""

    def source_for_replicas(self, origin: Origin, words: Words) -> str:
        return ""

    def source_for_ranks(self, origin: Origin, words: Words, place: Place) -> str:
        """It may call `share`, which gives this rank's `args` and `kwargs`."""
        return ""

    def spread(self, call: ast.Call, place: Place) -> bool:
        """Edits the call that builds a Trainer so that it trains on the ranks. False if it needs no change."""
        return False


def loaded(names: Iterable[str]) -> tuple[type, ...]:
    """Those of the named classes that have been imported."""
    found = (getattr(sys.modules.get(module), name, None) for module, name in (entry.split(":") for entry in names))
    return tuple(kind for kind in found if isinstance(kind, type))
