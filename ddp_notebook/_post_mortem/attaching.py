"""Looks at a running job's ranks a few times, and tells those that wait from those that they wait for."""

import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from ddp_notebook._diagnose.faults import left_waiting
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import Finding, Location, name_ranks
from ddp_notebook._post_mortem import processes, py_spy, stacks, verdict
from ddp_notebook._post_mortem.job import OutsideJob
from ddp_notebook._protocol.events import Exited, Stacks, Thread
from ddp_notebook._results.trial import Trial

_LOOKS, _PAUSE = 4, 0.8
_MOST_WORKERS = 8
_POLLS = ("init_process_group", "new_group", "monitored_barrier")


@dataclass(frozen=True)
class _StackSample:
    threads: list[py_spy.SpiedThread]
    wakings: int  # of the main thread so far

    @property
    def place(self) -> tuple[tuple[str, int], ...]:
        return tuple((frame.filename, frame.line) for frame in self.threads[0].frames)


def explain(pid: int, on_progress: Callable[[float], None]) -> Trial:
    running = processes.find(pid)
    looks: dict[int, list[_StackSample]] = {rank: [] for rank in running.ranks}
    started = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        for number in range(_LOOKS):
            on_progress(number / _LOOKS)
            time.sleep(_PAUSE if number else 0)
            for rank, look in zip(looks, pool.map(_look_at, running.ranks.values()), strict=True):
                looks[rank] += [look] if look else []
    if not any(looks.values()):
        raise WrongCall(f"py-spy cannot read the ranks of process {pid}. To see why, run: py-spy dump --pid {pid}")
    span = f"{time.monotonic() - started:.0f} s"
    job = OutsideJob("", [f"the stacks of process {pid}, {_LOOKS} times in {span}"], running.size, is_running=True)
    moving = [rank for rank, own in looks.items() if any(look.place != own[0].place for look in own)]
    passed = {look.place for rank in moving for look in looks[rank]}  # so no rank is held there
    for rank, own in looks.items():
        if own:
            _add_rank(job, rank, running, own, may_wait=own[0].place not in passed)
    job.title = os.path.basename(job.script) or "The job"
    for rank in running.finished:
        job.add(rank, Exited(0))
    job.blank = Finding(
        "undecided",
        "warning",
        f"No rank was held in a collective for the {span} that the job was watched."
        + (f" {name_ranks(moving).capitalize()} moved on meanwhile." if moving else "")
        + "\nIt may be making progress, or all of its ranks may be stuck in their own code: their stacks show where.",
        "If its output has stopped, attach again in a minute, and compare the stacks.",
    )
    if unread := set(range(job.size)) - job.heard:
        job.notes.append(f"There is no stack of {name_ranks(unread)}, which may run elsewhere, or have ended.")
    job.notes.append("The job was not paused, and still runs. A few seconds cannot tell a hang from one long step.")
    return verdict.reach(job)


def _look_at(process: psutil.Process) -> _StackSample | None:
    with contextlib.suppress(psutil.Error):
        if (threads := py_spy.threads(process.pid)) and threads[0].frames:
            return _StackSample(threads, process.num_ctx_switches().voluntary)
    return None


def _add_rank(
    job: OutsideJob, rank: int, running: processes.RunningJob, looks: list[_StackSample], *, may_wait: bool
) -> None:
    process = running.ranks[rank]
    workers: list[Thread] = []
    folder, began, has_gpu = "", 0.0, False
    with contextlib.suppress(psutil.Error, OSError):
        folder, began = process.cwd(), process.create_time() + 1  # which the system rounds down
        children = [child for child in process.children() if child not in running.ranks.values()]
        for child in list(filter(processes.is_python, children))[:_MOST_WORKERS]:
            workers += [_thread(f"worker {child.pid}", each, folder, began) for each in py_spy.threads(child.pid)[:1]]
        has_gpu = any(
            os.path.realpath(file.path).startswith(("/dev/nvidia", "/dev/kfd"))
            for file in os.scandir(f"/proc/{process.pid}/fd")
        )
    main, *others = looks[-1].threads
    threads = [_thread("main", main, folder, began)]
    threads += [_thread(each.thread_name or "a thread", each, folder, began) for each in others]
    job.add(rank, Stacks(tuple(threads)), Stacks(tuple(workers), of_workers=True))
    job.site(rank, threads[0].users)
    if may_wait and (operation := _held_in(looks, stacks.collective_in(threads[0].frames), has_gpu=has_gpu)):
        job.add_wait_in(rank, threads[0], "waits", operation)


def _held_in(looks: list[_StackSample], collective: str, *, has_gpu: bool) -> str:
    """A quick loop is at one line most of the time too. But gloo lets a waiting thread sleep, and CUDA has it spin."""
    if len(looks) < 2 or any(look.place != looks[0].place for look in looks):
        return ""
    mains = [look.threads[0] for look in looks]
    if has_gpu:
        return collective or left_waiting.GPU_WORK * all(main.active and not main.owns_gil for main in mains)
    is_asleep = looks[-1].wakings - looks[0].wakings < 2 and not all(main.active for main in mains)
    return collective if is_asleep or collective in _POLLS else ""


def _thread(name: str, spied: py_spy.SpiedThread, folder: str, began: float) -> Thread:
    paths = ((f.filename if f.filename.startswith("<") else os.path.join(folder, f.filename), f) for f in spied.frames)
    frames = [stacks.with_source(Location(path, frame.line, "", frame.name), began) for path, frame in paths]
    return stacks.thread(name, reversed(frames))
