"""Reads the part of a local copy that an HTTP Range asks for."""

import io
from typing import BinaryIO

from ddp_notebook._remote.journal import LocalCopy


def read(copy: LocalCopy, asked: str | None) -> tuple[BinaryIO, int, str]:
    """The content, its length, and its Content-Range if it is a part."""
    if not asked:
        return open(copy.path, "rb"), copy.size, ""
    first, _, last = asked.removeprefix("bytes=").partition("-")
    start = int(first) if first else max(copy.size - int(last), 0)
    end = min(int(last) + 1, copy.size) if first and last else copy.size
    with open(copy.path, "rb") as file:
        file.seek(start)
        part = file.read(max(end - start, 0))
    return io.BytesIO(part), len(part), f"bytes {start}-{end - 1}/{copy.size}"
