"""Tells the versions that the trial wrote from those of other processes.

Only opens are heard, and not writes. So a file is the trial's until inotify says that it was closed as often as the
trial opened it. Its version then is noted, and any other version is somebody else's.
"""

import os
import time

from msgspec.structs import replace

from ddp_notebook._files import descriptors
from ddp_notebook._files.journal import FolderWatch, Journal, OthersWrite, OwnVersion, PathState, Writing
from ddp_notebook._files.writers import OpenWriters
from ddp_notebook._internals import linux_calls

# Until a call that was let go is taken to have been made: if the file has changed, and if it has not.
_SECONDS_TO_CHANGE, _SECONDS_TO_FAIL = 0.5, 10.0


def is_the_trials(journal: Journal, path: str, now: PathState) -> bool:
    if len(journal.machines.get(path, ())) > 1:  # none of them hears the others' closes
        return True
    if now.number in journal.others["during"]:
        return False
    if now.version in journal.own:
        return True
    if (writing := journal.writing.get(path)) and writing.number in (0, now.number):
        return True
    return now.kind == "file" and any(each.number == now.number for each in journal.writing.values())


class Authorship:
    """Call its methods while the journal is held. The listeners of one machine share `inotify`."""

    def __init__(self, journal: Journal, writers: OpenWriters, machine: str, inotify: int | None) -> None:
        self._journal, self._writers, self.machine, self._inotify = journal, writers, machine, inotify
        self._last: dict[int, str] = {}  # the path that each thread last changed
        self.is_watching = False

    def begin(self, caller: int, path: str, now: PathState, *, is_open: bool) -> None:
        self._watch(path.rpartition("/")[0] or "/")
        earlier = self._journal.writing.get(path)
        opens = (earlier.opens if earlier and earlier.number in (0, now.number) else 0) + is_open
        number = now.number if self._inotify is not None else 0
        self._journal.write(
            Writing(path, self.machine, time.time(), now.version, opens, number, self._inotify is not None)
        )
        self._last[caller] = path

    def withdraw(self, path: str) -> None:
        """An open was heard, and then not made."""
        if (writing := self._journal.writing.get(path)) and writing.opens:
            self._journal.write(replace(writing, opens=writing.opens - 1))

    def move(self, old: str, new: str, now: PathState) -> None:
        """The file is about to get a new name, under which it is the trial's."""
        if writing := self._journal.writing.get(old):
            self._watch(os.path.dirname(new))
            number = now.number if self._inotify is not None else 0
            self._journal.write(replace(writing, path=new, number=number, since=time.time()))
        if now.version not in self._journal.own:
            self._journal.write(OwnVersion(now.version, now.number))

    def forget(self, path: str, now: PathState) -> None:
        """The path is about to be removed, and a new file may get the inode's number."""
        if path in self._journal.writing:
            self._end(self._journal.writing[path], now)

    def catch_up(self, caller: int = 0) -> None:
        """A thread that makes a call has finished its last."""
        for watch, name in linux_calls.closed_files(self._inotify) if self._inotify is not None else ():
            path = f"{self._journal.watches.get((self.machine, watch), '').rstrip('/')}/{name}"
            if self._journal.machines.get(path) == {self.machine}:
                self._on_close(path)
        writing = self._journal.writing.get(self._last.pop(caller, ""))
        if writing and (not writing.opens or self._inotify is None):
            self._end_if_closed(writing, may_be_unchanged=self._inotify is not None)
        elif writing:
            self._learn_number(writing)

    def look_again(self) -> None:
        """For what no close has ended: inotify joins events that are alike, and a call may fail."""
        for writing in list(self._journal.writing.values()):
            self._learn_number(writing)
            if writing.machine == self.machine and (age := time.time() - writing.since) > _SECONDS_TO_CHANGE:
                self._end_if_closed(writing, may_be_unchanged=age > _SECONDS_TO_FAIL)

    def _watch(self, folder: str) -> None:
        if self._inotify is not None and (number := linux_calls.watch_folder(self._inotify, folder)) >= 0:
            self.is_watching = True
            if self._journal.watches.get((self.machine, number)) != folder:
                self._journal.write(FolderWatch(self.machine, number, folder))

    def _learn_number(self, writing: Writing) -> None:
        if not writing.number and writing.is_exact and (number := PathState.of(writing.path).number):
            self._journal.write(replace(writing, number=number))

    def _on_close(self, path: str) -> None:
        now, writing = PathState.of(path), self._journal.writing.get(path)
        if writing and writing.number in (0, now.number) and writing.opens > 1:
            self._journal.write(replace(writing, opens=writing.opens - 1))
        elif writing and writing.opens:
            self._end(writing, now)
        elif not writing and now.number in self._journal.written and now.number not in self._journal.others["after"]:
            # A close too many, with no write since the last: the two writers had the file open at once.
            self._journal.write(OthersWrite(now.number, "during" if now.version in self._journal.own else "after"))

    def _end_if_closed(self, writing: Writing, *, may_be_unchanged: bool) -> None:
        now = PathState.of(writing.path)
        if now.version == writing.began_as and not may_be_unchanged:
            return
        if writing.opens and now.kind == "file" and writing.number in (0, now.number):
            is_open = self._writers.exist(writing.path, now)
            if is_open is None and self._inotify is None:
                is_open = any(status.st_ino == now.number for status in descriptors.open_files().values())
            if is_open is not False:
                return
        self._end(writing, now)

    def _end(self, writing: Writing, now: PathState) -> None:
        is_same = writing.number in (0, now.number)
        self._journal.write(
            OwnVersion(now.version, now.number, writing.path) if is_same else OwnVersion(path=writing.path)
        )
