"""A rank's log. A short one stays in memory; a long one goes to a file, and memory keeps its start and end."""

import atexit
import codecs
import collections
import functools
import os
import shutil
import tempfile
from typing import BinaryIO

from ddp_notebook._results.trial import IN_MEMORY

ON_DISK = 256 * 2**20
_MOST_SENT = 64 * 2**20
FILES_KEPT = 32  # the oldest is deleted to make room, and all of them when Python exits
_files: collections.deque[str] = collections.deque()


class Log:
    def __init__(self, rank: int) -> None:
        self.file = ""
        self._rank, self._size = rank, 0
        self._head, self._tail = b"", bytearray()
        self._spill: BinaryIO | None = None
        self._on_disk = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, data: bytes) -> str:
        """Returns the text that `data` completes."""
        self._size += len(data)
        self._tail += data
        if self._head:
            self._write(data)
        elif self._size > IN_MEMORY:
            self._head = bytes(self._tail[: IN_MEMORY // 4])
            self._write(bytes(self._tail))
        if self._head and len(self._tail) > IN_MEMORY:
            del self._tail[: -IN_MEMORY // 2]
        return self._decoder.decode(data)

    def whole(self) -> bytes:
        """As much as a browser can be sent. It says where the rest is."""
        if not self._head:
            return bytes(self._tail)
        try:
            with open(self.file, "rb") as file:
                start = file.read(_MOST_SENT)
        except OSError:  # it has made room for newer ones
            start = self._head
        left = self._size - len(start)
        return start + f"\n[{left:,} more bytes; see {self.file or 'no file'}]\n".encode() * bool(left)

    def close(self) -> str:
        """Returns the log's text."""
        if self._spill:
            self._spill.close()
        if not self._head:
            return self._tail.decode(errors="replace")
        tail = self._tail[-IN_MEMORY // 2 :]
        kept = "the whole log is" if self._on_disk == self._size else f"its first {self._on_disk:,} bytes are"
        gap = f"\n[{self._size - len(self._head) - len(tail):,} bytes left out; {kept} in {self.file or 'no file'}]\n"
        return self._head.decode(errors="replace") + gap + tail.decode(errors="replace")

    def _write(self, data: bytes) -> None:
        try:
            if not self.file:
                descriptor, self.file = tempfile.mkstemp(".log", f"rank-{self._rank}-", _folder())
                self._spill = os.fdopen(descriptor, "wb", buffering=0)
                _files.append(self.file)
                if len(_files) > FILES_KEPT:
                    os.unlink(_files.popleft())
            if self._spill and not self._spill.closed:
                self._on_disk += self._spill.write(data[: ON_DISK - self._on_disk])
        except OSError:  # a full disk ends the file, not the trial; `close` says how much it holds
            if self._spill:
                self._spill.close()


@functools.cache
def _folder() -> str:
    folder, owner = tempfile.mkdtemp(prefix="ddp-notebook-logs-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return folder
