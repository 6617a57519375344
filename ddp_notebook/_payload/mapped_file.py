"""A payload as one nameless file, which every rank on a machine maps. Its large buffers are shared until written to."""

import mmap
import os
import pickle
import struct
import tempfile
from typing import BinaryIO

LARGE = 2**18  # bytes; a smaller buffer stays in the pickle
_SPAN = struct.Struct("!QQ")


def create() -> BinaryIO:
    if hasattr(os, "memfd_create"):  # memory that no limit on /dev/shm applies to
        return open(os.memfd_create("ddp_notebook"), "r+b")
    return tempfile.TemporaryFile()


class Writer:
    """The file holds the buffers, each on its own pages, then the pickle, the spans of all those, and their number."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._end = file, 0
        self._spans: list[tuple[int, int]] = []
        file.truncate(0)

    def take(self, buffer: pickle.PickleBuffer) -> bool:
        """For pickle's `buffer_callback`: true for a buffer that is left to it."""
        with buffer.raw() as content:
            if content.nbytes < LARGE:
                return True
            write_at(self._file, self.reserve(content.nbytes), content)
        return False

    def reserve(self, size: int) -> int:
        start = self._end + -self._end % mmap.PAGESIZE
        self._spans.append((start, size))
        self._end = start + size
        return start

    def finish(self, pickled: memoryview) -> None:
        write_at(self._file, self.reserve(len(pickled)), pickled)
        index = b"".join(_SPAN.pack(*span) for span in (*self._spans, (len(self._spans), 0)))
        write_at(self._file, self._end, memoryview(index))


def write_at(file: BinaryIO, start: int, content: memoryview) -> None:
    done = 0
    while done < len(content):
        done += os.pwrite(file.fileno(), content[done:], start + done)


def read(descriptor: int) -> tuple[memoryview, list[memoryview]]:
    """The pickle and its buffers. Writing to a buffer copies only the pages that it touches."""
    mapped = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    count, _ = _SPAN.unpack(mapped[-_SPAN.size :])
    views = []
    for start, size in _SPAN.iter_unpack(mapped[-_SPAN.size * (count + 1) : -_SPAN.size]):
        views.append(memoryview(mapped)[start : start + size])
    return views.pop(), views
