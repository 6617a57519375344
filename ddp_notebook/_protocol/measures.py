"""What the ranks of a comparison write down for each optimizer step. It lives for one call, and is never saved."""

import contextlib
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

Role = Literal["ranks", "joined", "in turn", "unbroken", "resumed"]
MOST_STEPS = 1000
BUCKETS = 251  # that a tensor is folded into: a prime, so that no usual row length folds onto itself


@dataclass(frozen=True)
class RankPart:
    """A rank's own parameter, such as an expert's, and where one process has it."""

    model: int  # in the order in which they first run
    rank: int
    name: str
    whole: str  # the name of one process's parameter
    dimension: int = 0
    rows: tuple[int, int, int] | None = None  # the slice of that, along the dimension

    @property
    def index(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.dimension, slice(*self.rows)) if self.rows else ()

    @property
    def label(self) -> str:
        rows = ":".join(map(str, self.rows or ())).removesuffix(":1")
        return f"{self.whole}[{':, ' * self.dimension}{rows}]" if rows else self.whole


@dataclass(frozen=True)
class Measure:
    """Asks a run for its measures. One process takes the ranks' batches `joined`, or else `in turn`.

    Its `remarks` say what it switched off, how else it was `disturbed`, and why its measures were `cut` short.
    """

    folder: str
    role: Role
    ranks: int = 0  # whose batches it takes
    switches_off: tuple[str, ...] = ()  # of `dropout` and `BatchNorm`
    keeps_noise: bool = True  # for one process to be given; otherwise a draw explains a difference
    parts: tuple[RankPart, ...] = ()  # of the parameters that are divided between the ranks
    break_at: int = 0  # the step from which on a checkpoint is looked for
    breaks_trainers: bool = False  # a Trainer is told to save there, and to resume

    def file(self, name: str, rank: int = 0, role: Role | None = None) -> Path:
        return Path(self.folder, f"{role or self.role}-{rank}-{name}")

    def read(self, name: str, rank: int = 0, role: Role | None = None) -> Iterator[Any]:
        with contextlib.suppress(FileNotFoundError, EOFError), open(self.file(name, rank, role), "rb") as file:
            while True:
                yield pickle.load(file)


class CaughtSave(NamedTuple):
    """What an unbroken run has saved after a step."""

    step: int
    paths: tuple[
        str, ...
    ]  # written since that step, first the one with the weights; none for a Trainer that was told to
    is_sure: bool  # that they hold the weights
    files: Mapping[str, Any]  # the state of each path that the run had changed by then


class ScheduleForecast(NamedTuple):
    """What a run holds for later steps, at the end of the first step after a break."""

    rates: tuple[tuple[float, ...], ...]  # for each scheduler, those that it is about to give
    scaler: Mapping[str, Any]


class Sums(NamedTuple):
    """They add up over any division of a tensor's elements."""

    sizes: float
    squares: float
    elements: int


class Loss(NamedTuple):
    value: float
    reduction: Literal["", "sum", "mean"] = ""
    scale: float = 1.0  # by which the code multiplied it after that
    items: float = 0.0  # that a mean was taken over, where its graph says
    sums: tuple[tuple[float, int], ...] = ()  # where it adds up terms: for each that is a sum, its scale and its items


@dataclass
class MeasuredStep:
    number: int = 0
    optimizer: str = ""
    frames: tuple[Any, ...] = ()  # of the backward pass, innermost first
    losses: list[Loss] = field(default_factory=list)
    lr: tuple[float, ...] = ()
    schedulings: int = 0  # steps of all schedulers so far
    clipping: tuple[float, float] | None = None  # the norm before it, and the limit
    collectives: set[str] = field(default_factory=set)  # that the code made on the way to the loss
    is_rough: bool = False  # it was computed in 16 bits
    is_on_a_gpu: bool = False

    inputs: list[Sums] = field(default_factory=list)  # of the model
    first_input: Sums | None = None  # of its first layer with parameters
    rows: int = 0
    is_collated_anew: bool = False  # the ranks' samples were made into one batch, which may be padded differently
    layers: dict[str, tuple[str, Sums]] = field(default_factory=dict)  # the class and the output of each, in order
    draws: tuple[int, ...] = ()  # a digest of each generator's state, if the code drew from one
    generators: set[int] = field(default_factory=set)  # the places of those that it drew from
    random_start: tuple[int, ...] = ()

    # On rank 0, and each rank for its own parts. Each is folded into a few numbers.
    gradients: Mapping[str, Any] = field(default_factory=dict)
    start: Mapping[str, Any] = field(default_factory=dict)  # the weights before the first step
    weights: Mapping[str, Any] = field(default_factory=dict)
    buffers: Mapping[str, Any] = field(default_factory=dict)

    # Beside a break.
    indices: int = 0  # a digest of its batch's, where a loader tells them
    size: float = 0.0  # of this rank's own weights, before the step
    state: tuple[float, ...] = ()  # the optimizer's
    loss_scale: float = 0.0
