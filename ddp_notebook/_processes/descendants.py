"""Finds and ends every process below this one, however it was started."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Collection

import psutil

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
# These remove shared memory once their clients are gone, and then end by themselves.
_JANITORS = ("torch_shm_manager", "multiprocessing.resource_tracker")
_SECONDS_FOR_JANITORS, _SECONDS_TO_DIE = 1.0, 2.0


def adopt_orphans() -> None:
    """A rank's children become ours when it dies, even those in sessions of their own. Linux only."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def below(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def end_all() -> None:
    start = time.monotonic()
    while reap() and (elapsed := time.monotonic() - start) < _SECONDS_TO_DIE:
        for process in below(os.getpid()):
            with contextlib.suppress(psutil.Error):
                if elapsed > _SECONDS_FOR_JANITORS or not _is_janitor(process):
                    process.kill()
        time.sleep(0.005)


def end_orphans(spared: Collection[int]) -> None:
    """Ends all that is below us, but for these children and what is below them."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while orphans := [child for child in psutil.Process().children() if child.pid not in spared]:
        for orphan in orphans:
            with contextlib.suppress(psutil.Error, ChildProcessError):
                orphan.kill()  # its own children come to us in turn
                os.waitpid(orphan.pid, os.WNOHANG)
        if time.monotonic() > deadline:
            return
        time.sleep(0.005)


def reap() -> bool:
    """Collects the children that have ended, and returns whether any still runs."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _is_janitor(process: psutil.Process) -> bool:
    return any(name in " ".join(process.cmdline()) for name in _JANITORS)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
