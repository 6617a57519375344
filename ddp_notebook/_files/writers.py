"""Finds the other processes that have a file open for writing."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

import psutil

from ddp_notebook._files import descriptors
from ddp_notebook._files.journal import PathState
from ddp_notebook._internals import linux_calls

_SECONDS_FRESH = 1.0  # of the list of all open files, where no lease says whether to look at it


class OpenWriter(NamedTuple):
    pid: int  # 0 if it cannot be seen
    position: int = 0
    is_log: bool = False  # it cannot read, and holds no lock, so it can do without seeing the trial's writes
    is_idle: bool = False  # a database or temporary file of the notebook's, which waits for the trial


class OpenWriters:
    def __init__(self) -> None:
        self.here = descriptors.OpenHere()
        self._open: dict[str, list[str]] = {}
        self._listed = -_SECONDS_FRESH

    def exist(self, path: str, state: PathState) -> bool | None:
        """The trial's own processes count too. None if it is unknown."""
        return None if state.inode in self.here else linux_calls.has_a_writer(path)

    def of(self, path: str, state: PathState, guarded: Collection[int]) -> list[OpenWriter]:
        """The processes that are `guarded`, and those below them, are the trial's, and are left out."""
        if (exist := self.exist(path, state)) is False:
            return []
        if exist or time.monotonic() > self._listed + _SECONDS_FRESH:
            self._open, self._listed = _all_open_files(), time.monotonic()
        # A file that was removed goes by its old name.
        links = self._open.get(path) or [link for each in self._open.values() for link in each if exist]
        found = list(_writers(links, state))
        if exist and not found and linux_calls.has_a_writer(path):  # through a mapping, or in another container
            return [OpenWriter(0)]
        return [each for each in found if _line_of(each.pid).isdisjoint(guarded)]


def positions(writers: list[OpenWriter]) -> str:
    """It stays the same while none of them writes."""
    return " ".join(sorted(f"{each.pid}:{each.position}" for each in writers if not each.is_idle))


def _all_open_files() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if (name := os.readlink(link := f"/proc/{pid}/fd/{number}")).startswith("/"):
                        found.setdefault(name, []).append(link)
    return found


def _writers(links: list[str], state: PathState) -> Iterator[OpenWriter]:
    for link in links:
        with contextlib.suppress(OSError), open(link.replace("/fd/", "/fdinfo/")) as info:
            fields = dict(line.partition(":")[::2] for line in info)
            access, pid = int(fields["flags"], 8) & os.O_ACCMODE, int(link.split("/")[2])
            if access != os.O_RDONLY and PathState.of(link, follow=True).inode == state.inode:
                is_idle = access == os.O_RDWR and pid in _line_of(os.getpid())
                yield OpenWriter(pid, int(fields["pos"]), access == os.O_WRONLY and "lock" not in fields, is_idle)


def _line_of(pid: int) -> set[int]:
    """The process and those above it."""
    try:
        return {pid, *(parent.pid for parent in psutil.Process(pid).parents())}
    except psutil.Error:
        return set()
