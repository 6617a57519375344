"""What one rank of an estimate writes down. It lives for one call, and is never saved."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ddp_notebook._findings import Location
from ddp_notebook._results.estimate import Holder, Moment, Stretch

Precision = Literal["float16", "tf32", "float32"]
# What was last done to the training's loops: a counter was set ahead, periodic code was run early, or they were left.
Steering = Literal["", "stages", "periods", "out"]
Change = Literal[
    "batch",
    "length",
    "checkpointing",
    "sharding",
    "more GPUs",
    "units",
    "autocast",
    "bfloat16",
    "fused",
    "bucket view",
    "meta",
    "gather",
    "own GPU",
]


@dataclass(frozen=True)
class MemoryRequest:
    """One allocation."""

    size: int
    moment: Moment
    step: int  # from 1
    module: str = ""
    location: Location | None = None


@dataclass(frozen=True)
class Growth:
    per_step: int  # bytes
    location: Location | None
    graphs: Location | None  # the backward pass whose graphs are kept
    steps_to_confirm: int  # that a second run can afford, to see whether it ends as a queue's would
    epoch_steps: int | None = None  # if it was only seen within one epoch
    last_step: int | None = None  # of the real job, if the second run came to that


@dataclass(frozen=True)
class Exchange:
    """A step's collectives of one kind, among one set of ranks."""

    operation: str
    ranks: int
    nodes: int
    calls: int
    given: int  # bytes
    carried: int  # the least that a rank's link must carry in one direction


@dataclass(frozen=True)
class Waste:
    kind: Literal["reductions", "shard reductions", "waits", "small collectives"]
    count: int  # in a step
    location: Location | None


@dataclass(frozen=True)
class Usage:
    rank: int
    steps: int = 0
    has_computed: bool = False  # a module was called, or a backward pass made
    has_empty_batches: bool = False  # all of them
    peak: int = 0
    reserved: int = 0
    parts: Mapping[str, int] = field(default_factory=dict)
    at_peak: MemoryRequest | None = None
    refused: MemoryRequest | None = None  # the first for which there is no room
    on_first_gpu: int = 0  # the most that it had on its machine's first GPU, which is another rank's
    holders: tuple[Holder, ...] = ()
    timeline: tuple[Stretch, ...] = ()
    peaks_after: Mapping[str, int] = field(default_factory=dict)  # by `Change`
    layers: str = ""  # that would be checkpointed or sharded
    samples: tuple[tuple[int, ...], ...] = ()  # the shape of one, in each batch of the training
    growth: Growth | None = None
    exchanges: tuple[Exchange, ...] = ()
    operations: Mapping[str, int] = field(default_factory=dict)  # floating-point ones in a step, by `Precision`
    waste: tuple[Waste, ...] = ()

    assumptions: tuple[str, ...] = ()
    unfollowed: str = ""  # why the run had to end, or why its failure may be our doing
    failed_after: Steering = ""
    unstepped: str = ""  # an optimizer that is yet to make its state
    wanted: tuple[int, ...] = ()  # ranks without which it cannot go on
    wants_stages: bool = False
