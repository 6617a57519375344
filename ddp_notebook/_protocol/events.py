"""What a rank tells the kernel, as lines of JSON. Recordings store the same lines, so fields are only ever added.

No event carries a time of day: nothing is concluded from comparing two machines' clocks.
"""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ddp_notebook import _json
from ddp_notebook._findings import Finding, Location
from ddp_notebook._protocol.channels import Channel, Meeting
from ddp_notebook._protocol.terms import Terms

Phase = Literal["load", "run", "thread", "cleanup", "return"]
Origin = Literal[
    "user", "gradients", "buffers", "setup", "buckets", "join", "shards", "sharded gradients", "state", "tensor"
]


_BY_TAG: dict[str, type["Event"]] = {}


class Event:
    """An event that only one fault needs is defined in that fault's file."""

    tag: ClassVar[str]  # its name in a recording, which never changes
    is_frequent: ClassVar[bool]  # a long recording keeps only the first and the last of these

    def __init_subclass__(cls, *, tag: str, is_frequent: bool = False) -> None:
        if _BY_TAG.setdefault(tag, cls).__qualname__ != cls.__qualname__:
            raise TypeError(f"{cls.__name__} takes the tag of {_BY_TAG[tag].__name__}. Give it another.")
        cls.tag, cls.is_frequent = tag, is_frequent


@dataclass(frozen=True)
class Unknown(Event, tag="Unknown"):
    """Stands for an event that a later release wrote."""

    written_as: str


@dataclass(frozen=True)
class Failure:
    """An exception. `frames` are the user's own, outermost first."""

    type: str
    message: str
    traceback: str
    frames: tuple[Location, ...] = ()
    disconnected: bool = False  # it only says that a peer went away
    missing_module: str = ""


@dataclass(frozen=True)
class Thread:
    """A stack, outermost frame first, and the frames in it that are the user's own."""

    name: str
    frames: tuple[Location, ...]
    users: tuple[Location, ...]


# The life of a rank.


@dataclass(frozen=True)
class Site(Event, tag="Site"):
    """Numbers a stack of the user's frames, so that later events need only the number. Site 0 is unknown."""

    id: int
    frames: tuple[Location, ...]


@dataclass(frozen=True)
class Started(Event, tag="Started"):
    device: str


@dataclass(frozen=True)
class Beat(Event, tag="Beat", is_frequent=True):
    """Sent a few times a second from a side thread."""

    site: int
    memory: int = 0
    gpu_memory: int = 0
    blocked: Meeting | None = None  # what the main thread cannot get past until its peers join in
    threaded: bool = False  # another thread might yet make a collective
    batches: int = 0  # that DataLoaders have given so far
    held: int = 0  # earlier beats in a row that found the main thread at this very instruction


@dataclass(frozen=True)
class Stacks(Event, tag="Stacks"):
    threads: tuple[Thread, ...]
    of_workers: bool = False
    is_dumped: bool = False  # the rank did not answer, so they were read from outside


@dataclass(frozen=True)
class Note(Event, tag="Note"):
    text: str
    unwatched: bool = False  # it says what no probe covers


@dataclass(frozen=True)
class Found(Event, tag="Found"):
    """A finding that a rank can make alone."""

    finding: Finding


@dataclass(frozen=True)
class ReplicaOutput(Event, tag="ReplicaOutput"):
    replica: int
    text: str


@dataclass(frozen=True)
class Raised(Event, tag="Raised"):
    failure: Failure
    phase: Phase


@dataclass(frozen=True)
class Held:
    """A tensor that a frame of the user's held when an exception passed through it."""

    place: Location
    name: str
    description: str
    is_on_the_line: bool


@dataclass(frozen=True)
class Holding(Event, tag="Holding"):
    tensors: tuple[Held, ...]  # innermost frame first


@dataclass(frozen=True)
class Returned(Event, tag="Returned"):
    summary: str


@dataclass(frozen=True)
class Interrupted(Event, tag="Interrupted"):
    """The rank is ending because it was told to."""


@dataclass(frozen=True)
class Counted(Event, tag="Counted", is_frequent=True):
    """The rank has finished this many steps of its first optimizer."""

    steps: int


@dataclass(frozen=True)
class Sufficed(Event, tag="Sufficed"):
    """The rank has taken the steps that it was asked to. What it does from here on is our doing, and no evidence."""


@dataclass(frozen=True)
class Idle(Event, tag="Idle"):
    """A reason why no step was taken, in case none is."""

    cause: Literal["trainer", "exit", "loader"]
    why: str
    fix: str
    frames: tuple[Location, ...] = ()


@dataclass(frozen=True)
class WantsRanks(Event, tag="WantsRanks"):
    """The script starts its own processes, and not as many as the trial has."""

    count: int
    frames: tuple[Location, ...] = ()


@dataclass(frozen=True)
class WantsGpus(Event, tag="WantsGpus"):
    """The code cannot go on without CUDA, and the trial may start again with pretend GPUs."""


@dataclass(frozen=True)
class LookedForGpus(Event, tag="LookedForGpus"):
    """The user's code asked whether there is a GPU, and was told that there is none."""

    frames: tuple[Location, ...]


@dataclass(frozen=True)
class Sealed(Event, tag="Sealed"):
    """Ends both of a recorded rank's files of events, with the sizes that they had before it."""

    rare: int
    segment: int
    frequent: int


@dataclass(frozen=True)
class Exited(Event, tag="Exited"):
    code: int | None  # None when a recording cannot tell
    last: Thread | None = None  # where it was, if it could still say


@dataclass(frozen=True)
class Debugging(Event, tag="Debugging"):
    active: bool
    output: str = ""
    prompt: str = ""  # not empty when pdb waits for a line


@dataclass(frozen=True)
class Profiled(Event, tag="Profiled"):
    table: str
    trace: str


# What the probes see.


_NO_TERMS = Terms()
RETURN = "return"  # the primitive for the end of a function that a script spawned
CROSSABLE = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather", "scatter")


@dataclass(frozen=True)
class Called(Event, tag="Called", is_frequent=True):
    """Sent before a rank enters a collective, since a mismatch can abort it there."""

    channel: Channel
    number: int
    operation: str  # by its torch.distributed name
    primitive: str  # what the backend is asked for; `all_gather_object` makes two `all_gather`s
    site: int
    tensors: str = ""
    terms: Terms = _NO_TERMS
    shape: tuple[int, ...] = ()
    sends: tuple[int, ...] = ()  # elements for each peer in an all-to-all
    receives: tuple[int, ...] = ()
    origin: Origin = "user"
    library: str = ""  # the package and function that made the call, when the user's code did not
    subject: str = (
        ""  # the key that picked the tensor, in a loop over names; one of several DDP models; or FSDP's module
    )
    branch: tuple[str, ...] = ()  # the arms of `if` statements that the call sits in, as `file:line:arm`
    handling: Failure | None = None  # the exception that is passing through a `finally` or `except`
    statements: int = 0  # a digest of the statements that led to the call, however they are laid out
    round: int = 0  # for a call in a loop over names; it changes with each backward pass or optimizer step
    is_bounded: bool = False  # it gives up soon by itself, and the code may expect that
    device: Literal["", "cpu", "cuda"] = ""  # of its tensors, where that is known and picks the backend
    is_queued: bool = False  # NCCL runs it in its turn on the GPU, and the caller goes on


@dataclass(frozen=True)
class Awaited(Event, tag="Awaited", is_frequent=True):
    """Nothing that the rank queues on its GPU from now on starts until this collective has completed."""

    meeting: Meeting


@dataclass(frozen=True)
class Destroying(Event, tag="Destroying"):
    """The rank has entered `destroy_process_group`, in which NCCL waits for its peers."""

    channel: Channel  # the default group's stands for every group
    site: int
    handling: Failure | None = None


@dataclass(frozen=True)
class GaveUp(Event, tag="GaveUp", is_frequent=True):
    """A wait with a timeout of its own has raised."""

    meeting: Meeting


@dataclass(frozen=True)
class Stepped(Event, tag="Stepped", is_frequent=True):
    data: float
    compute: float
    waiting: float


def _plain(value: Any) -> Any:
    return value.text if isinstance(value, _json.Textual) else vars(value)


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_plain, allow_nan=False, check_circular=False)


# Training makes the same collectives in every step, and only their numbers differ. So each is coded once, as number 0.
_CALL = re.compile(rb'(\["Called",\{"channel":"[^"\\]*","number":)([1-9]\d{0,17})(,.*)', re.DOTALL)


def to_line(event: Event) -> bytes:
    if type(event) is Called and event.handling is None:
        channel, number, *rest = vars(event).values()
        before, after = _around_the_number(channel, *rest)
        return b"%b%d%b" % (before, number, after)
    return _encode(event)


@functools.lru_cache(maxsize=4096)
def _around_the_number(channel: Channel, *rest: Any) -> tuple[bytes, bytes]:
    before, _, after = _encode(Called(channel, 0, *rest)).partition(b'"number":0')
    return before + b'"number":', after


def _encode(event: Event) -> bytes:
    try:
        line = _ENCODER.encode([event.tag, event])
    except ValueError:  # a NaN or an infinity, which needs the slower way
        line = _ENCODER.encode([event.tag, _json.encode(event)])
    return line.encode() + b"\n"


def from_line(line: bytes) -> Event:
    """Raises ValueError for anything that no release's `to_line` would write."""
    if parts := _CALL.fullmatch(line):
        channel, _, *rest = _fields_of_call(b"%b0%b" % (parts[1], parts[3]))
        return Called(channel, int(parts[2]), *rest)
    return _decode(line)


@functools.lru_cache(maxsize=4096)
def _fields_of_call(line: bytes) -> tuple[Any, ...]:
    return tuple(vars(_decode(line)).values())


def _decode(line: bytes) -> Event:
    match json.loads(line):
        case [str(tag), dict(fields)] if tag.isidentifier():
            return _json.decode(_BY_TAG[tag], fields) if tag in _BY_TAG else Unknown(tag)
    raise ValueError("it is not an event")
