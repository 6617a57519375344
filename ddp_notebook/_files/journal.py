"""What each path was before a trial first touched it. All of the trial's processes write one journal."""

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ddp_notebook import _json

# How a file's content is kept. With "size" it has only been added to, so cutting it back restores it.
Kept = Literal["", "size", "copy", "link", "lost"]


@dataclass(frozen=True)
class State:
    kind: Literal["none", "file", "folder", "link", "other"] = "none"
    mode: int = 0
    size: int = 0
    modified: int = 0
    inode: tuple[int, int] = (0, 0)
    target: str = ""

    @classmethod
    def of(cls, path: str | Path) -> "State":
        try:
            status = os.lstat(path)
        except OSError:
            return cls()
        mode, inode = stat.S_IMODE(status.st_mode), (status.st_dev, status.st_ino)
        if stat.S_ISREG(status.st_mode):
            return cls("file", mode, status.st_size, status.st_mtime_ns, inode)
        if stat.S_ISDIR(status.st_mode):
            return cls("folder", mode, modified=status.st_mtime_ns)
        return cls("link", target=os.readlink(path)) if stat.S_ISLNK(status.st_mode) else cls("other")


@dataclass(frozen=True)
class Entry:
    path: str
    was: State
    kept: Kept = ""


class Journal:
    def __init__(self, store: Path) -> None:
        self.entries: dict[str, Entry] = {}
        self.linked: set[tuple[int, int]] = set()  # the inodes that are kept by a hard link
        self.originals: dict[tuple[int, int], State] = {}  # by inode, of the files that are sure to be still there
        self._file, self._read, self._descriptor = store / "journal", 0, -1

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Shuts out other threads and processes, and catches up with what they wrote."""
        import fcntl

        with open(self._file, "a+b", buffering=0) as file:  # opened anew, since a fork would share the lock
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                file.seek(self._read)
                for line in file.read().splitlines():
                    with contextlib.suppress(ValueError):  # a kill or a full disk can cut a line short
                        self._take(_json.decode(Entry, json.loads(line)))
                self._read, self._descriptor = file.tell(), file.fileno()
                yield
            finally:
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_UN)

    def write(self, entry: Entry) -> Entry:
        self._read += os.write(self._descriptor, b"\n" + json.dumps(_json.encode(entry)).encode())
        self._take(entry)
        return entry

    def _take(self, entry: Entry) -> None:
        self.entries[entry.path] = entry
        if entry.kept == "link":
            self.linked.add(entry.was.inode)
        if entry.was.kind == "file" and entry.kept in ("", "size", "link"):
            self.originals[entry.was.inode] = entry.was
        else:
            self.originals.pop(entry.was.inode, None)
