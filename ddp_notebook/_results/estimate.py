"""The result of running a program at its real size, on tensors that have no content."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ddp_notebook import _json
from ddp_notebook._findings import Finding, Location
from ddp_notebook._results.base import Result

Part = Literal["parameters", "gradients", "optimizer", "activations", "other"]
PARTS: tuple[Part, ...] = ("parameters", "gradients", "optimizer", "activations", "other")
Moment = Literal["setup", "forward", "backward", "step", "between"]  # `step` is the optimizer's


@dataclass(frozen=True)
class Holder:
    """Tensors of one part, from like modules and one line, that are alive at the peak."""

    part: Part
    size: int
    module: str = ""  # as in `model.layers.*.mlp`
    location: Location | None = None


@dataclass(frozen=True)
class Stretch:
    """A piece of the timeline. Each point has the bytes of every one of `PARTS`."""

    title: str
    points: tuple[tuple[int, ...], ...]
    moments: tuple[Moment, ...]  # one for each point


@dataclass(frozen=True)
class Saving:
    """One change to the program, and about how high the peak would then be."""

    change: str
    how: str
    peak: int


@dataclass(frozen=True)
class Bound:
    """A step's arithmetic or traffic, and the least time that it could take. A real step takes longer."""

    what: str
    amount: str
    seconds: float
    at: str  # the speed that this rests on


@dataclass(frozen=True, repr=False)
class Estimate(Result):
    """What `estimate` measured. Sizes are in bytes, and are those of the fullest rank."""

    saved_as = "estimate"

    target: str
    nprocs: int
    nnodes: int
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()  # the waste that shows, and what had to be assumed
    peak: int = 0  # in tensors
    reserved: int = 0  # by the caching allocator
    parts: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(PARTS, 0))  # the most that each took
    traffic: int = 0  # given to collectives in one steady optimizer step
    largest: int | None = None
    gpu: str = ""
    room: int | None = None  # the GPU's memory, less what is set aside for CUDA itself
    rank: int = 0  # the fullest of those that were run
    holders: tuple[Holder, ...] = ()
    savings: tuple[Saving, ...] = ()
    bounds: tuple[Bound, ...] = ()
    log: str = ""  # the end of what the fullest rank, or the one that failed, printed
    versions: Mapping[str, str] = field(default_factory=dict)
    _largest_of: str = ""
    _is_whole: bool = False  # the program was followed to its steady steps, or to its end
    _fits: bool = True
    _waste: tuple[str, ...] = ()  # those of `notes`
    _unwatched: tuple[str, ...] = ()  # likewise
    _timeline: tuple[Stretch, ...] = ()
    _origin: Any = field(default=None, compare=False, metadata=_json.UNSAVED)

    @property
    def _gaps(self) -> tuple[str, ...]:
        return self._unwatched


def gib(size: float) -> str:
    """In the units of nvidia-smi and of torch's own error."""
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:,.{2 if size < 10 * unit else 1 if size < 100 * unit else 0}f} {name}"
    return f"{size:.0f} B"
