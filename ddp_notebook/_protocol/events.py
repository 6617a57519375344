"""What a rank tells the kernel. Recordings store the same events, so fields are only ever added.

No event carries a time of day: nothing is concluded from comparing two machines' clocks.
"""

from dataclasses import dataclass
from typing import Literal

import msgspec

from ddp_notebook._findings import Finding, Location
from ddp_notebook._protocol.channels import CallId, Channel
from ddp_notebook._protocol.terms import Terms

Phase = Literal["load", "run", "thread", "cleanup", "return"]
Origin = Literal[
    "user", "gradients", "buffers", "setup", "buckets", "join", "shards", "sharded gradients", "state", "tensor"
]


class Event(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="event"):
    """Its `tag` names it in a recording, and never changes. One that only one fault needs is in that fault's file."""


class Frequent(Event, frozen=True):
    """A long recording keeps only the first and the last of these."""


class Unknown(Event, tag="Unknown", frozen=True):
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
    may_be_ours: bool = False  # a smoke test's short epoch may have caused it


@dataclass(frozen=True)
class Thread:
    """A stack, outermost frame first, and the frames in it that are the user's own."""

    name: str
    frames: tuple[Location, ...]
    users: tuple[Location, ...]


# The life of a rank.


class Site(Event, tag="Site", frozen=True):
    """Numbers a stack of the user's frames, so that later events need only the number. Site 0 is unknown."""

    id: int
    frames: tuple[Location, ...]


class Started(Event, tag="Started", frozen=True):
    device: str


class Beat(Frequent, tag="Beat", frozen=True):
    """Sent a few times a second from a side thread."""

    site: int
    memory: int = 0
    gpu_memory: int = 0
    blocked: CallId | None = None  # what the main thread cannot get past until its peers join in
    threaded: bool = False  # another thread might yet make a collective
    batches: int = 0  # that DataLoaders have given so far
    held: int = 0  # earlier beats in a row that found the main thread at this very instruction


class Stacks(Event, tag="Stacks", frozen=True):
    threads: tuple[Thread, ...]
    of_workers: bool = False
    is_dumped: bool = False  # the rank did not answer, so they were read from outside


class Note(Event, tag="Note", frozen=True):
    text: str
    unwatched: bool = False  # it says what no probe covers


class Found(Event, tag="Found", frozen=True):
    """A finding that a rank can make alone."""

    finding: Finding


class ReplicaOutput(Event, tag="ReplicaOutput", frozen=True):
    replica: int
    text: str


class Raised(Event, tag="Raised", frozen=True):
    failure: Failure
    phase: Phase


@dataclass(frozen=True)
class Held:
    """A tensor that a frame of the user's held when an exception passed through it."""

    place: Location
    name: str
    description: str
    is_on_the_line: bool


class Holding(Event, tag="Holding", frozen=True):
    tensors: tuple[Held, ...]  # innermost frame first


class Returned(Event, tag="Returned", frozen=True):
    summary: str


class Interrupted(Event, tag="Interrupted", frozen=True):
    """The rank is ending because it was told to."""


class Counted(Frequent, tag="Counted", frozen=True):
    """The rank has finished this many steps of its first optimizer."""

    steps: int


class ReachedLimit(Event, tag="Sufficed", frozen=True):
    """The rank has taken the steps that it was asked to. What it does from here on is our doing, and no evidence."""

    is_after_trainer: bool = False  # its Trainer has ended by its own means, so it owes its peers no collective


class Idle(Event, tag="Idle", frozen=True):
    """A reason why no step was taken, in case none is."""

    cause: Literal["trainer", "exit", "loader"]
    why: str
    fix: str
    frames: tuple[Location, ...] = ()


class WantsRanks(Event, tag="WantsRanks", frozen=True):
    """The script starts its own processes, and not as many as the trial has."""

    count: int
    frames: tuple[Location, ...] = ()


class WantsGpus(Event, tag="WantsGpus", frozen=True):
    """The code cannot go on without CUDA, and the trial may start again with pretend GPUs."""


class LookedForGpus(Event, tag="LookedForGpus", frozen=True):
    """The user's code asked whether there is a GPU, and was told that there is none."""

    frames: tuple[Location, ...]
    is_demand: bool = False  # the code failed for want of them


class Sealed(Event, tag="Sealed", frozen=True):
    """Ends both of a recorded rank's files of events, with the sizes that they had before it."""

    rare: int
    segment: int
    frequent: int


class Exited(Event, tag="Exited", frozen=True):
    code: int | None  # None when a recording cannot tell
    last: Thread | None = None  # where it was, if it could still say


class Debugging(Event, tag="Debugging", frozen=True):
    active: bool
    output: str = ""
    prompt: str = ""  # not empty when pdb waits for a line


class Profiled(Event, tag="Profiled", frozen=True):
    table: str
    trace: str


# What the probes see.


_NO_TERMS = Terms()
RETURN = "return"  # the primitive for the end of a function that a script spawned
CROSSABLE = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather", "scatter")


class Called(Frequent, tag="Called", frozen=True):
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
    subject: str = ""  # the tensor's key, in a loop over names; one of several DDP models; or FSDP's module
    branch: tuple[str, ...] = ()  # the arms of `if` statements that the call sits in, as `file:line:arm`
    handling: Failure | None = None  # the exception that is passing through a `finally` or `except`
    statements: int = 0  # a digest of the statements that led to the call, however they are laid out
    round: int = 0  # for a call in a loop over names; it changes with each backward pass or optimizer step
    is_bounded: bool = False  # it gives up soon by itself, and the code may expect that
    device: Literal["", "cpu", "cuda"] = ""  # of its tensors, where that is known and picks the backend
    is_queued: bool = False  # NCCL runs it in its turn on the GPU, and the caller goes on


class Awaited(Frequent, tag="Awaited", frozen=True):
    """Nothing that the rank queues on its GPU from now on starts until this collective has completed."""

    call_id: CallId


class Destroying(Event, tag="Destroying", frozen=True):
    """The rank has entered `destroy_process_group`, in which NCCL waits for its peers."""

    channel: Channel  # the default group's stands for every group
    site: int
    handling: Failure | None = None


class GaveUp(Frequent, tag="GaveUp", frozen=True):
    """A wait with a timeout of its own has raised."""

    call_id: CallId


class Stepped(Frequent, tag="Stepped", frozen=True):
    data: float
    compute: float
    waiting: float
