"""What a rank tells the kernel, as lines of JSON. Recordings store the same lines, so fields are only ever added.

No event carries a time of day: nothing is concluded from comparing two machines' clocks.
"""

import json
from dataclasses import dataclass
from typing import Literal

from ddp_notebook import _json
from ddp_notebook._findings import Finding, Location
from ddp_notebook._protocol.channels import Meeting

Phase = Literal["load", "run", "thread", "cleanup", "return"]
Origin = Literal["user", "gradients", "buffers", "setup", "buckets", "join"]


class Event:
    pass


@dataclass(frozen=True)
class Failure:
    """An exception. `frames` are the user's own, outermost first."""

    type: str
    message: str
    traceback: str
    frames: tuple[Location, ...] = ()
    disconnected: bool = False  # it only says that a peer went away


@dataclass(frozen=True)
class Thread:
    """A stack, outermost frame first, and the frames in it that are the user's own."""

    name: str
    frames: tuple[Location, ...]
    users: tuple[Location, ...]


# The life of a rank.


@dataclass(frozen=True)
class Site(Event):
    """Numbers a stack of the user's frames, so that later events need only the number. Site 0 is unknown."""

    id: int
    frames: tuple[Location, ...]


@dataclass(frozen=True)
class Started(Event):
    device: str


@dataclass(frozen=True)
class Beat(Event):
    """Sent a few times a second from a side thread."""

    site: int
    memory: int = 0
    gpu_memory: int = 0
    blocked: Meeting | None = None  # what the main thread cannot get past until its peers join in
    threaded: bool = False  # another thread might yet make a collective
    batches: int = 0  # that DataLoaders have given so far


@dataclass(frozen=True)
class Stacks(Event):
    threads: tuple[Thread, ...]
    of_workers: bool = False
    is_dumped: bool = False  # the rank did not answer, so they were read from outside


@dataclass(frozen=True)
class Note(Event):
    text: str
    unwatched: bool = False  # it says what no probe covers


@dataclass(frozen=True)
class Found(Event):
    """A finding that a rank can make alone."""

    finding: Finding


@dataclass(frozen=True)
class ReplicaOutput(Event):
    replica: int
    text: str


@dataclass(frozen=True)
class Raised(Event):
    failure: Failure
    phase: Phase


@dataclass(frozen=True)
class Returned(Event):
    summary: str


@dataclass(frozen=True)
class Interrupted(Event):
    """The rank is ending because it was told to."""


@dataclass(frozen=True)
class Counted(Event):
    """The rank has finished this many steps of its first optimizer."""

    steps: int


@dataclass(frozen=True)
class Sufficed(Event):
    """The rank has taken the steps that it was asked to. What it does from here on is our doing, and no evidence."""


@dataclass(frozen=True)
class Idle(Event):
    """A reason why no step was taken, in case none is."""

    cause: Literal["trainer", "exit", "loader"]
    why: str
    fix: str
    frames: tuple[Location, ...] = ()


@dataclass(frozen=True)
class WantsRanks(Event):
    """The script starts its own processes, and not as many as the trial has."""

    count: int
    frames: tuple[Location, ...] = ()


@dataclass(frozen=True)
class Sealed(Event):
    """Ends both of a recorded rank's files of events, with the sizes that they had before it."""

    rare: int
    segment: int
    frequent: int


@dataclass(frozen=True)
class Exited(Event):
    code: int | None  # None when a recording cannot tell
    last: Thread | None = None  # where it was, if it could still say


@dataclass(frozen=True)
class Debugging(Event):
    active: bool
    output: str = ""
    prompt: str = ""  # not empty when pdb waits for a line


@dataclass(frozen=True)
class Profiled(Event):
    table: str
    trace: str


# What the probes see.


RETURN = "return"  # the primitive for the end of a function that a script spawned
CROSSABLE = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather", "scatter")


@dataclass(frozen=True)
class Called(Event):
    """Sent before a rank enters a collective, since a mismatch can abort it there."""

    channel: str
    number: int
    operation: str  # by its torch.distributed name
    primitive: str  # what the backend is asked for; `all_gather_object` makes two `all_gather`s
    site: int
    tensors: str = ""
    terms: str = ""  # all else that the ranks must agree on, such as the root, dtype and element count
    shape: tuple[int, ...] = ()
    sends: tuple[int, ...] = ()  # elements for each peer in an all-to-all
    receives: tuple[int, ...] = ()
    origin: Origin = "user"
    library: str = ""  # the package and function that made the call, when the user's code did not
    subject: str = ""  # the key that picked the tensor, in a loop over names; or one of several DDP models
    branch: tuple[str, ...] = ()  # the arms of `if` statements that the call sits in, as `file:line:arm`
    handling: Failure | None = None  # the exception that is passing through a `finally` or `except`
    statements: int = 0  # a digest of the statements that led to the call, however they are laid out
    round: int = 0  # for a call in a loop over names; it changes with each backward pass or optimizer step
    is_bounded: bool = False  # it gives up soon by itself, and the code may expect that


@dataclass(frozen=True)
class GaveUp(Event):
    """A wait with a timeout of its own has raised."""

    meeting: Meeting


@dataclass(frozen=True)
class Slot:
    """A parameter or buffer that DDP pairs with its peers' by position."""

    name: str
    tensor: str
    role: Literal["parameter", "frozen parameter", "buffer"]


@dataclass(frozen=True)
class Wrapped(Event):
    """Sent before DDP's constructor runs. `model` is its group's channel and its place among that group's models."""

    model: Meeting
    slots: tuple[Slot, ...]
    site: int


@dataclass(frozen=True)
class Unused(Event):
    """Parameters that DDP still waits for after backward. With no names, it withdraws the last one."""

    model: Meeting
    step: int
    names: tuple[str, ...]
    site: int
    definitions: tuple[Location, ...] = ()
    frozen: bool = False  # they stopped requiring gradients after DDP took them


@dataclass(frozen=True)
class ReadyTwice(Event):
    names: tuple[str, ...]
    site: int
    taken_for_unused: bool = False


@dataclass(frozen=True)
class Tracked(Event):
    """Names the parameters whose digests a stream of `Weights` will carry."""

    model: Meeting
    stream: str
    names: tuple[str, ...]
    outside: tuple[str, ...] = ()  # those that DDP does not hold


@dataclass(frozen=True)
class Weights(Event):
    """Digests of parameters that should be equal on every rank at the same `number` of a stream."""

    model: Meeting
    stream: str
    number: int
    step: int
    moment: Literal["forward", "step", "end"]
    digests: tuple[int, ...]
    whole: bool  # False when large parameters were sampled
    site: int = 0
    settings: tuple[tuple[str, str], ...] = ()  # the optimizer's `lr` and the like
    unreduced: Literal["", "no_sync", "bypassed"] = ""
    backward_site: int = 0


@dataclass(frozen=True)
class NonFinite(Event):
    model: Meeting
    step: int
    names: tuple[str, ...]
    site: int
    source: Literal["input", "gradient", "weights"]
    applied: bool = True  # False when the run raised before the optimizer stepped


@dataclass(frozen=True)
class Epoch(Event):
    """The start of one pass over a loader that fed a DDP model's training."""

    model: Meeting
    loader: int  # the same for passes that begin on the same line
    sites: tuple[int, ...]  # where its sampler and the loader were made, and where it is iterated
    sampler: str
    dataset: int  # the same for a rank's passes over one data set
    indices: tuple[int, ...]
    batches: tuple[int, ...]  # digests of what the loader gave
    fed: tuple[int, ...]  # digests of what the model was given
    shuffled: bool = False
    settings: tuple[tuple[str, int], ...] = ()  # a DistributedSampler's seed, epoch, rank and num_replicas
    share: tuple[int, int] | None = None  # the size of this rank's shard, and of the whole that it was cut from
    rows: tuple[tuple[float, ...], ...] = ()  # for each tensor in a shard's batches, a sum for each index
    seed: int | None = None  # torch's, unless the order is fixed or comes from a generator of the loader's own


@dataclass(frozen=True)
class Alone(Event):
    """At its end, the rank has stepped an optimizer at `site` and has exchanged no tensor."""

    site: int


@dataclass(frozen=True)
class Stepped(Event):
    data: float
    compute: float
    waiting: float


_BY_NAME = {kind.__name__: kind for kind in Event.__subclasses__()}
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=vars, allow_nan=False, check_circular=False)


def to_line(event: Event) -> bytes:
    try:
        line = _ENCODER.encode([type(event).__name__, event])
    except ValueError:  # a NaN or an infinity, which needs the slower way
        line = _ENCODER.encode([type(event).__name__, _json.encode(event)])
    return line.encode() + b"\n"


def from_line(line: bytes) -> Event:
    """Raises ValueError for anything that `to_line` did not write."""
    match json.loads(line):
        case [str(name), fields] if name in _BY_NAME:
            return _json.decode(_BY_NAME[name], fields)
    raise ValueError("it is not an event")
