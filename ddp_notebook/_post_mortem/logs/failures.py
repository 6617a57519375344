"""Turns a printed exception into the `Failure` that a watched rank would have sent."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from ddp_notebook._code import syntax
from ddp_notebook._diagnose.faults import exceptions, reduction, wrong_device
from ddp_notebook._diagnose.faults.left_waiting import Waiting
from ddp_notebook._findings import Finding, Location
from ddp_notebook._post_mortem import stacks
from ddp_notebook._post_mortem.job import OutsideJob
from ddp_notebook._post_mortem.logs.forms import NATIVE, Printer
from ddp_notebook._post_mortem.logs.tracebacks import PrintedError
from ddp_notebook._protocol.events import Event, Failure, Thread
from ddp_notebook._stacks import failures

_TIMED_OUT = re.compile(r"(?i)timed? ?out|failed to pass monitoredBarrier")
_OF_THE_STORE = ("DistNetworkError", "DistStoreError")
_FOLLOWS = re.compile(
    r"is killed by signal: Terminated|ncclRemoteError|closed by remote peer|Socket Timeout|Watchdog caught"
    r"|via c10d key-value store|Operation timed out"
)
_CANNOT_LISTEN = re.compile(r"failed to (listen|bind)")
_LAUNCHER = re.compile(
    r"distributed/(elastic/|launcher/|run\.py|launch\.py)|multiprocessing/spawn\.py|accelerate/commands/|deepspeed/launcher/"
)
_REPORTS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")
GPU_ASSERTION = "It is most often an index or a label out of range. A trial with --device pretend raises at the line."
_LONGEST_MESSAGE = 8000
_NO_GRADIENT = re.compile(r"Parameter(s| indices) which did not receive grad for rank \d+: (.*)")
_READY_TWICE = re.compile(r"Parameter at index (\d+)(?: with name (\S+))? has been marked")
_NAMES_ITS_RANK = re.compile(r"(?:did not receive grad for rank |^\[)(\d{1,5})(?::|\] is setting up NCCL)")
_NAMES_THE_ABSENT = re.compile(r"ncclUniqueId from \[(\d{1,5})\]|Ranks? ([\d, ]+) failed to pass monitoredBarrier")
_OF_NCCL = r"nccl(System|Internal|UnhandledCuda)Error"
# What a live trial finds with its probes, and a log shows only by the error that it led to.
_KNOWN = (
    (
        r"watchdog got stuck",
        "stall",
        "A call to CUDA never returned, or held Python's lock for minutes. See `dmesg` for Xid errors. If a step is "
        "only that slow, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC.",
    ),
    (
        _OF_NCCL,
        "exception",
        "NCCL failed by itself, which is more often the network, a GPU or their setup than your code. Run the job with "
        "NCCL_DEBUG=WARN for its reason, and see `dmesg` for Xid errors.",
    ),
    (
        r"DDP expects same model|appears not to match (sizes|strides)",
        "model-mismatch",
        "Build the same layers on every rank, in one order and outside any branch on the rank, before wrapping. A rank "
        "that is said to have 0 parameters has more often failed or hung before it came this far.",
    ),
    (
        r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives",
        "collective-mismatch",
        "Every rank must make the same collectives in the same order, on tensors of one shape. The rank that reports "
        "this need not be the one that differs.",
    ),
    (
        r"Duplicate GPU detected|at least two devices, cuda:\d+ and cuda:\d+",
        "wrong-device",
        wrong_device.WHY["default"][1],
    ),
)


@dataclass
class LoggedFailure:
    error: PrintedError
    failure: Failure
    thread: Thread
    printer: Printer
    rank: int | None

    @property
    def how(self) -> Waiting:
        return "timed out" if _TIMED_OUT.search(self.failure.message) else "was cut off"

    @property
    def absent(self) -> tuple[int, ...] | None:
        """The ranks that it says it waited for, unless it numbers them within a smaller group."""
        own, found = (pattern.search(self.failure.message) for pattern in (_NAMES_ITS_RANK, _NAMES_THE_ABSENT))
        if not found or (own and int(own[1]) != self.rank):
            return None
        return tuple(map(int, re.findall(r"\b\d{1,5}\b", found[1] or found[2])))

    @property
    def is_launchers(self) -> bool:
        """A launcher raises because a rank has failed, or has been told to end."""
        frames = self.thread.frames
        if self.failure.type.endswith(_REPORTS):
            return True
        return any(_LAUNCHER.search(frame.file) for frame in frames[-3:]) and self.thread.users[-1:] != frames[-1:]

    @property
    def is_launchers_own(self) -> bool:
        """It failed by itself, as when its port is taken."""
        reports = self.failure.type.endswith((*_REPORTS, "SignalException", "CalledProcessError"))
        return self.is_launchers and not (reports or self.failure.disconnected or "Rendezvous" in self.failure.type)

    @property
    def is_nccls(self) -> bool:
        """NCCL says this much of a fault in a link, a GPU or a peer."""
        return bool(re.search(_OF_NCCL, self.failure.message))

    def is_native_beside(self, traced: Collection[int | None]) -> bool:
        """C++ throws again as a process ends, so its errors count only for a rank that has no traceback."""
        return self.failure.type == NATIVE and self.rank is not None and self.rank not in traced and None not in traced

    def folded(self) -> "LoggedFailure":
        return replace(self, failure=replace(self.failure, disconnected=True))


def describe(
    error: PrintedError, printer: Printer, rank: int | None, written_at: float, assertion: str
) -> LoggedFailure:
    first = _unwound(error, written_at)
    message = "\n".join(first.message).strip()[:_LONGEST_MESSAGE]
    if first.worker and "ray::" not in first.worker:
        message += f" ({failures.raised_in(first.worker)})"
    if assertion and "device-side assert" in message:
        headline, newline, rest = message.partition("\n")
        message = f"{headline}: {assertion}{newline}{rest}"
    thread = stacks.thread("main", first.frames)
    parts = re.split(r"(?m)^(?=  File |\S)", "\n".join(error.lines) + "\n") if error.lines else []
    failure = Failure(first.type, message, "".join(failures.folded(parts)), thread.users, _is_disconnection(first))
    named = _NAMES_ITS_RANK.search(message)
    return LoggedFailure(error, failure, thread, printer, int(named[1]) if rank is None and named else rank)


def _is_disconnection(error: PrintedError) -> bool:
    text = "\n".join(error.message)
    if _CANNOT_LISTEN.search(text):
        return False
    is_torchs = error.type == NATIVE or error.type.endswith(("RuntimeError", "DistBackendError", "DistError"))
    own = is_torchs and (failures.says_a_peer_is_gone(text) or bool(_FOLLOWS.search(text)))
    own |= error.type.endswith(_OF_THE_STORE)
    return own or bool(error.is_raised_from and error.earlier and _is_disconnection(error.earlier))


def _unwound(error: PrintedError, written_at: float) -> PrintedError:
    """The exception that started it, under those that cleaning up added. One that is cut short has no type."""
    while (earlier := error.earlier) and (not error.type or not error.is_raised_from):
        follows = not error.type or _is_disconnection(error) or _is_disconnection(earlier)
        if not follows and not any(_is_cleanup(frame, written_at) for frame in error.frames):
            break
        error = earlier
    return error


def _is_cleanup(frame: Location, written_at: float) -> bool:
    is_here = stacks.is_unchanged(frame.file, written_at)
    return frame.function == "__exit__" or (is_here and syntax.in_finally(frame.file, frame.line))


def reducers_events(job: OutsideJob, rank: int, failure: Failure) -> list[Event]:
    """DDP's own errors name the parameters by their index, unless TORCH_DISTRIBUTED_DEBUG was set."""
    if not reduction.is_reducers_error(failure):
        return []
    site = job.site(rank, failure.frames)
    if reduction.TWICE.search(failure.message):
        twice = _READY_TWICE.search(failure.message)
        return [reduction.ReadyTwice(((twice[2] or f"Parameter {twice[1]}") if twice else "A parameter",), site)]
    listed = {found[1]: found[2].replace(",", " ").split() for found in _NO_GRADIENT.finditer(failure.message)}
    names = listed.get("s") or [f"parameter {index}" for index in listed.get(" indices", ()) if index.isdecimal()]
    return [reduction.Unused((job.world(), 1), 0, tuple(names) or ("A parameter",), site)]


def finding_of(failure: Failure, ranks: list[int]) -> Finding:
    """For what the faults of a live trial cannot judge: an error of no known rank, or one whose probe was not there."""
    finding = exceptions.finding_of(failure, ranks)
    known = next((row for row in _KNOWN if re.search(row[0], failure.message)), None)
    return replace(finding, kind=known[1], fix=known[2]) if known else finding


def needs_a_probe(failure: Failure) -> bool:
    return any(re.search(pattern, failure.message) for pattern, _, _ in _KNOWN)
