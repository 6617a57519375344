"""The frames that the kernel and a supervisor exchange over one byte stream: a socket, or ssh's stdin and stdout."""

import enum
import json
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from ddp_notebook import _json
from ddp_notebook._files.journal import Undoes
from ddp_notebook._protocol.measures import Measure
from ddp_notebook._protocol.sizing import Sizing
from ddp_notebook._protocol.state import Settings, Start

T = TypeVar("T")
# "on demand" is none, unless the code turns out to need some. "shared" are pretend ones with real ones behind them.
Gpus = Literal["none", "on demand", "pretend", "shared", "real"]
_HEAD = struct.Struct("!BiQ")
CHUNK = 1 << 20
SECONDS_OF_SILENCE = 8.0  # after which the kernel and a node, which ping each other, give each other up
# A node prints this line before its first frame, so that a login banner is not taken for one.
GREETING = b"ddp_notebook node, protocol 1\n"


class Kind(enum.IntEnum):
    LAUNCH = 1  # to a supervisor
    PAYLOAD = 2
    COMMAND = 3
    LOG = 4  # from a supervisor
    EVENTS = 5
    VALUE = 6
    HELLO = 7  # between the kernel and a node
    PING = 8
    VARIABLES = 9  # to a supervisor of live ranks, for their next cell; its `rank` names the file


class Frame(NamedTuple):
    kind: Kind
    rank: int
    body: bytes


@dataclass(frozen=True)
class Launch:
    """What a node needs to start its ranks."""

    strategy: Literal["ddp", "dp", "single"]
    nprocs: int  # ranks on this node, or replicas
    gpus: Gpus
    backend: str
    watch: bool
    profile: bool
    pdb: bool
    cwd: str
    start: Start
    store: str  # the name of the folder that keeps files
    undoes: Undoes  # unless it never does, a change to a file that could not be undone is refused
    is_quiet: bool  # nothing is reported to trackers
    has_group: bool  # it is ready before the target loads
    is_live: bool = False  # the ranks wait for cells
    steps: int | None = None
    cuts_epoch: bool = False  # so that it ends within `steps`; otherwise the ranks stop at the last step
    measure: Measure | None = None
    sizing: Sizing | None = None
    settings: Settings | None = None  # none for a script, which makes its own
    wandb_config: str = ""  # as JSON, if the caller has a run under way
    ranks: tuple[int, ...] = ()  # that one supervisor on the kernel's machine starts
    port: int = 0  # of their store
    run_id: str = ""
    path: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    cells: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    modules: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # file and text, for other machines
    torchrun: tuple[str, ...] = ()  # its flags, for other machines
    store_address: str = ""  # at which the other nodes reach the first
    peer_address: str = ""  # for the first node alone: another's, to choose a network interface by
    played_nodes: int = 1  # the kernel's machine stands for this many, each with `nprocs` ranks

    @property
    def processes(self) -> int:
        """The ranks on this machine."""
        return self.nprocs * self.played_nodes if self.strategy == "ddp" else 1


@dataclass(frozen=True)
class Command:
    verb: Literal["stacks", "stop", "kill", "input", "cell"]
    text: str = ""  # a line for pdb, or a `CellCommand`
    grace: float = 0.0  # seconds between "stop" and "kill"
    is_last: bool = False  # for "stacks": a "stop" follows, and may reach a peer first


@dataclass(frozen=True)
class Hello:
    """What a node says of itself."""

    software: tuple[str, ...]  # the versions of Python, torch and this package
    gpus: int
    nccl: bool
    memory: int
    master: str  # the address that `master_addr` has there
    address: str  # its own, on the route to `master_addr`; empty if there is none
    free_port: int
    python: str


def dumps(message: object) -> bytes:
    return json.dumps(_json.encode(message)).encode()


def loads(kind: type[T], body: bytes) -> T:
    return _json.decode(kind, json.loads(body))


def head(frame: Frame) -> bytes:
    return _HEAD.pack(frame.kind, frame.rank, len(frame.body))


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def pieces(frame: Frame) -> list[bytes]:
    """A small frame goes in one piece, so that its reader wakes once. A large one is not copied."""
    return [head(frame) + frame.body] if len(frame.body) <= CHUNK else [head(frame), frame.body]


def write(descriptor: int, frame: Frame) -> None:
    for piece in pieces(frame):
        write_all(descriptor, piece)


def read(descriptor: int) -> Frame:
    """Blocks for one frame and reads nothing past it. Raises EOFError when the stream ends."""
    kind, rank, size = _HEAD.unpack(_read_exactly(descriptor, _HEAD.size))
    return Frame(Kind(kind), rank, _read_exactly(descriptor, size))


def _read_exactly(descriptor: int, size: int) -> bytes:
    parts = []
    while size:
        parts.append(os.read(descriptor, min(size, CHUNK)))
        if not parts[-1]:
            raise EOFError
        size -= len(parts[-1])
    return b"".join(parts)


class Decoder:
    """Cuts frames from a stream that arrives in arbitrary pieces."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> Iterator[Frame]:
        self._pending += data
        while len(self._pending) >= _HEAD.size:
            kind, rank, size = _HEAD.unpack_from(self._pending)
            end = _HEAD.size + size
            if len(self._pending) < end:
                return
            frame = Frame(Kind(kind), rank, bytes(self._pending[_HEAD.size : end]))
            del self._pending[:end]
            yield frame


def backends(backend: str) -> str:
    """NCCL takes only CUDA tensors, and code that was written for the CPU must not fail for having GPUs."""
    return "cpu:gloo,cuda:nccl" if backend == "nccl" else backend
