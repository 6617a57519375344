"""The result of a trial. While a trial runs, the same types carry its snapshots."""

import dataclasses
import json
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, SupportsIndex, get_args

from ddp_notebook import _json
from ddp_notebook._errors import WrongCall
from ddp_notebook._files.changes import Files
from ddp_notebook._findings import Finding, Location
from ddp_notebook._results import files as undoing
from ddp_notebook._results.base import Result

IN_MEMORY = 2 * 2**20  # bytes of a rank's log

RankState = Literal[
    "starting", "running", "waiting", "debugging", "finished", "failed", "killed", "stopped", "lost", "unknown"
]
Outcome = Literal["running", "finished", "failed", "deadlocked", "timed-out", "stopped", "unknown"]
Stage = Literal["steps", "last-batch", "epoch-end", "evaluation", "save", "next-epoch"]
STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass(frozen=True)
class Stack:
    """Where one thread is, outermost frame first."""

    thread: str  # `main`, a thread's name, or `worker 1234` for a child process
    frames: tuple[Location, ...]
    seconds: float | None = None  # into the trial, where that is known
    moment: Literal["asked", "raised", "died", "last seen"] = "asked"  # a rank that has ended cannot be asked


@dataclass(frozen=True)
class PdbPrompt:
    """pdb waits for a line."""

    number: int
    text: str
    earlier: str  # the end of all that pdb has printed and been told


@dataclass(frozen=True)
class Collective:
    """One rank's part in a collective. Ranks meet in those with the same `group` and `number`."""

    group: str  # `default`, `ranks 0-1`, or `point to point`
    number: int
    operation: str
    tensors: str  # `float32[3, 4]`
    location: Location | None
    parted: bool = False  # the ranks disagree here


@dataclass(frozen=True)
class StepTime:
    """Seconds spent in one optimizer step. In a long run, the mean of the steps up to this one."""

    step: int
    data: float
    compute: float
    waiting: float


@dataclass(frozen=True)
class Rank:
    """One rank of a DDP trial, or one replica of a DP trial."""

    rank: int
    state: RankState
    device: str = ""
    node: str = ""  # empty where there is only the notebook's own machine
    exit_code: int | None = None  # negative for a signal
    seconds: float = 0.0
    memory: int = 0  # resident bytes
    gpu_memory: int = 0
    location: Location | None = None  # the current, or last, line of the user's code
    activity: str = ""  # `waiting for rank 1 at In[5], line 9`
    log: str = field(default="", repr=False)
    log_file: str = ""  # where the whole log is, when `log` holds only its start and end
    stacks: tuple[Stack, ...] = field(default=(), repr=False)
    collectives: tuple[Collective, ...] = field(default=(), repr=False)
    steps: tuple[StepTime, ...] = field(default=(), repr=False)
    profile: str = field(default="", repr=False)
    trace: str = field(default="", repr=False)  # Chrome trace JSON
    value_summary: str = ""  # all that a saved file keeps of `value`
    value: Any = field(default=None, compare=False, repr=False, metadata=_json.UNSAVED)
    steps_taken: int | None = None  # None where they were not counted
    # A live cell's plots and rich values, each by MIME type.
    _shown: tuple[Mapping[str, str], ...] = field(default=(), compare=False, repr=False, metadata=_json.UNSAVED)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A value may hold what only cloudpickle takes, such as the lambda that it came with."""
        try:
            pickle.Pickler(_Nowhere(), protocol.__index__()).dump(self.value)
        except (pickle.PicklingError, AttributeError, TypeError):
            import cloudpickle

            return _with_value, (dataclasses.replace(self, value=None), cloudpickle.dumps(self.value))
        return super().__reduce_ex__(protocol)


class _Nowhere:
    def write(self, data: object) -> None:
        pass


def _with_value(rank: Rank, value: bytes) -> Rank:
    return dataclasses.replace(rank, value=pickle.loads(value))


@dataclass(frozen=True, repr=False)
class Trial(Result):
    """What `trial` saw: `findings`, root cause first, and each rank's value, log and exit code."""

    saved_as = "trial"

    target: str
    strategy: Literal["ddp", "dp", "single"]
    placement: str  # which devices and backend, and why
    outcome: Outcome
    ranks: tuple[Rank, ...]
    findings: tuple[Finding, ...] = ()
    seconds: float = 0.0
    device: str = "cpu"
    backend: str = ""
    notes: tuple[str, ...] = ()  # probes that stood down, and what was changed to make the target run
    versions: Mapping[str, str] = field(default_factory=dict)
    _origin: Any = field(default=None, compare=False, metadata=_json.UNSAVED)  # for `reproduce`
    steps: int = 0  # of the first optimizer, that every rank finished
    seed: int | str | None = None  # `seed=` takes it, and repeats the random start
    unwatched: tuple[str, ...] = ()  # what no probe covered
    files: Files = field(default_factory=Files)
    _is_rehearsed: bool = False  # DataParallel ran on pretend GPUs
    _is_interrupted: bool = field(default=False, compare=False, metadata=_json.UNSAVED)  # or Stop, or pdb's quit
    _prompt: PdbPrompt | None = field(default=None, compare=False, metadata=_json.UNSAVED)  # of a snapshot
    _is_from_outside: bool = False  # we did not start the job, and only read its log, dumps or stacks
    _to_do: tuple[str, ...] = ()  # those of `notes` that ask something of the user
    _turned_off: tuple[str, ...] = ()  # those of `unwatched` that the caller chose
    nnodes: int = 1  # machines, real or pretend, with the same number of ranks on each
    lived: tuple[Stage, ...] = ()  # what a smoke test got through
    unreached: tuple[Location, ...] = ()  # the user's collectives, saves and loads that a smoke test did not run

    @property
    def ok(self) -> bool:
        """True when every rank ran to its end and nothing was found wrong."""
        return self.outcome == "finished" and super().ok

    @property
    def _gaps(self) -> tuple[str, ...]:
        return tuple(gap for gap in self.unwatched if gap not in self._turned_off)

    def undo(self) -> None:
        """Put back the files that the trial changed or removed, and take away those that it made.

        What something else has changed since is left alone, with a warning.
        """
        undoing.undo_for_the_user(self.files)

    def save_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write the ranks' profiles as one trace that Perfetto opens, with a process for each rank."""
        if not any(rank.trace for rank in self.ranks):
            raise WrongCall("This trial has no trace. Run it again with profile=True (--profile).")
        events = []
        for rank in self.ranks:
            events.append({"ph": "M", "name": "process_name", "pid": rank.rank, "args": {"name": f"rank {rank.rank}"}})
            events += [event | {"pid": rank.rank} for event in json.loads(rank.trace or "[]")]
        target = Path(path).expanduser()
        target.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
        return target
