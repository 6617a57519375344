"""What a trial's processes on one machine have written to remote places, as one file that all append to and read."""

import collections
import contextlib
import json
import os
import secrets
import threading
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple

_LONGEST_NAME = 60  # characters, each of up to four bytes
_journals: "weakref.WeakSet[RemoteJournal]" = weakref.WeakSet()


class LocalCopy(NamedTuple):
    path: str  # empty for a folder, and for what has only facts
    size: int
    time: float
    facts: dict[str, Any]


class Connect(NamedTuple):
    address: str
    port: int
    name: str
    is_guarded: bool


class RemoteJournal:
    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "journal"
        self._start_reading()
        _journals.add(self)

    def _start_reading(self) -> None:
        self._lock, self._position = threading.RLock(), 0
        self._copies: dict[str, LocalCopy | None] = {}  # None for what was removed
        self._folders: set[str] = set()
        self._writes: dict[tuple[str, bool], None] = {}
        self._connects: collections.Counter[Connect] = collections.Counter()

    def new_file(self, url: str) -> Path:
        """Nobody sees it before `put`."""
        (folder := self.folder / "copies" / secrets.token_hex(6)).mkdir(parents=True)
        return folder / (url.rpartition("/")[2][-_LONGEST_NAME:].lstrip(".") or "file")

    def put(self, url: str, file: Path | None = None, /, **facts: Any) -> None:
        self._replace(url, LocalCopy(str(file or ""), file.stat().st_size if file else 0, time.time(), facts))

    def remove(self, url: str) -> None:
        self._replace(url, None)

    def get(self, url: str) -> LocalCopy | None:
        return self._read()._copies.get(url)

    def knows(self, url: str) -> bool:
        """Whether it was written or removed."""
        return url in self._read()._copies

    def touches(self, url: str) -> bool:
        """Whether it, or anything in the folder of that name, was written or removed."""
        return self.knows(url) or url.rstrip("/") in self._folders

    def under(self, prefix: str) -> dict[str, LocalCopy | None]:
        """By what follows the prefix."""
        with self._lock:
            return {url[len(prefix) :]: copy for url, copy in self._read()._copies.items() if url.startswith(prefix)}

    def add_write(self, url: str, is_diverted: bool) -> None:
        if (url, is_diverted) not in self._read()._writes:
            self._append("write", url, is_diverted)

    def was_sent(self, url: str) -> bool:
        return (url, False) in self._read()._writes

    def writes(self, *, diverted: bool) -> tuple[str, ...]:
        return tuple(url for url, is_diverted in self._read()._writes if is_diverted == diverted)

    def add_connect(self, connect: Connect) -> None:
        self._append("connect", *connect)

    def connects(self) -> collections.Counter[Connect]:
        return self._read()._connects

    def _replace(self, url: str, copy: LocalCopy | None) -> None:
        earlier = self.get(url)
        self._append("copy", url, copy)
        if earlier and earlier.path and not (copy and copy.path == earlier.path):
            Path(earlier.path).unlink(missing_ok=True)

    def _append(self, *record: object) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self._file, "ab", buffering=0) as file:  # one call, so that processes do not mix their lines
            file.write(f"\n{json.dumps(record, default=str)}\n".encode())

    def _read(self) -> "RemoteJournal":
        with self._lock, contextlib.suppress(FileNotFoundError):
            if os.stat(self._file).st_size > self._position:
                with open(self._file, "rb") as file:
                    file.seek(self._position)
                    for line in file:
                        if not line.endswith(b"\n"):
                            break
                        self._position += len(line)
                        with contextlib.suppress(ValueError):  # it is blank, or a full disk has cut it
                            self._take(json.loads(line))
        return self

    def _take(self, record: list[Any]) -> None:
        match record:
            case ["copy", url, copy]:
                self._copies[url] = copy and LocalCopy(*copy)
                while url := url.rpartition("/")[0]:
                    self._folders.add(url)
            case ["write", url, is_diverted]:
                self._writes[url, is_diverted] = None
            case ["connect", *connect]:
                self._connects[Connect(*connect)] += 1


def _after_fork() -> None:
    """A thread that the fork left behind may have been half-way through reading."""
    for journal in _journals:
        journal._start_reading()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
