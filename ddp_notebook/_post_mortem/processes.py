"""Finds the ranks of a running job among this machine's processes, from any one of them or from their launcher."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import psutil

from ddp_notebook._errors import WrongCall
from ddp_notebook._post_mortem import py_spy
from ddp_notebook._post_mortem.job import MOST_RANKS

_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_OF_THE_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID")
Numbering = Callable[[psutil.Process], int | None]


@dataclass(frozen=True)
class RunningJob:
    ranks: Mapping[int, psutil.Process]
    size: int
    finished: tuple[int, ...] = ()


def find(pid: int) -> RunningJob:
    try:
        start = psutil.Process(pid)
        start.environ()
    except psutil.AccessDenied:
        raise WrongCall(py_spy.refusal(pid)) from None
    except (psutil.Error, OverflowError):
        raise WrongCall(f"No process {pid} runs on this machine. `pgrep -af python` lists those that do.") from None
    # From the most telling to the least: a scheduler's number may be that of a launcher.
    numberings: tuple[Numbering, ...] = (_local_rank, functools.cache(_spawned_as), _rank)
    for number_of in numberings:
        if found := _numbered_near(start, number_of):
            if number_of is _local_rank:
                return _with_local_ranks(found)
            return RunningJob(found, max(max(found) + 1, _size(found) if number_of is _rank else 0))
    raise WrongCall(
        f"Process {pid} ({start.name()}) is not a rank of a distributed job, and has started none. Give the id of "
        "torchrun or of a rank, on a machine that runs some: `pgrep -af python` lists them."
    )


def _numbered_near(start: psutil.Process, number_of: Numbering) -> dict[int, psutil.Process]:
    """Those below `start`, or below its launcher if it has a number itself."""
    root, own = start, number_of(start)
    while own is not None and number_of(root) == own and (parent := root.parent()):
        root = parent
    found: dict[int, psutil.Process] = {}
    for process in _from_the_top(root):
        is_of_the_job = own is None or _job_of(process) == _job_of(start)
        if is_of_the_job and is_python(process) and (number := number_of(process)) is not None:
            first = found.setdefault(number, process)
            if first != process and first not in process.parents():
                raise WrongCall(f"Several jobs run below process {root.pid}. Name a rank of one, such as {first.pid}.")
    return dict(sorted(found.items()))


def _with_local_ranks(found: dict[int, psutil.Process]) -> RunningJob:
    local_rank, some = next(iter(found.items()))
    variables, size = _variables(some), _size(found)
    is_torchruns = "TORCHELASTIC_RUN_ID" in variables
    if local_rank and not is_torchruns and "NODE_RANK" in variables and (parent := some.parent()):
        found = {0: parent} | found  # Lightning's first rank starts the others, and sets no RANK
    ranks = [_number(process, ("RANK",)) for process in found.values()]
    if None in ranks or len(set(ranks)) < len(ranks):
        first = (_number(some, ("NODE_RANK",)) or 0) * len(found)
    else:
        first = max(0, (ranks[0] or 0) - local_rank)
    # torchrun ends the job when a rank fails, so one that is missing has finished.
    here = range((_number(some, ("LOCAL_WORLD_SIZE",)) or 0) * is_torchruns)
    finished = tuple(first + each for each in here if each not in found)
    return RunningJob({first + each: found[each] for each in found}, max(size, first + max(found) + 1), finished)


def _size(found: Mapping[int, psutil.Process]) -> int:
    return max(_number(process, _SIZES) or 0 for process in found.values())


def _from_the_top(root: psutil.Process) -> Iterator[psutil.Process]:
    """Parents come before their children, so a rank comes before its DataLoader's workers."""
    with contextlib.suppress(psutil.Error):
        yield from (process for process in (root, *root.children(recursive=True)) if process.pid != os.getpid())


def is_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE and "python" in os.path.basename(process.exe()).lower()
    return False


def _variables(process: psutil.Process) -> Mapping[str, str]:
    """Those that it was started with."""
    with contextlib.suppress(psutil.Error):
        return process.environ()
    return {}


def _number(process: psutil.Process, names: tuple[str, ...]) -> int | None:
    variables = _variables(process)
    values = (variables[name] for name in names if variables.get(name, "").isdecimal())
    return next((int(value) for value in values if int(value) <= MOST_RANKS), None)


def _job_of(process: psutil.Process) -> list[str | None]:
    return list(map(_variables(process).get, _OF_THE_JOB))


def _local_rank(process: psutil.Process) -> int | None:
    return _number(process, ("LOCAL_RANK",))


def _rank(process: psutil.Process) -> int | None:
    return _number(process, _RANKS)


def _spawned_as(process: psutil.Process) -> int | None:
    """torch.multiprocessing gives the index as an argument, and sets no variable."""
    return py_spy.spawn_index(process.pid) if is_python(process) else None
