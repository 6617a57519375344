"""Finds and quotes the user's lines: in a running replica, in a traceback and in a function."""

import dis
import inspect
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from ddp_notebook._code import sources
from ddp_notebook._code.frames import locate, runs_users_code
from ddp_notebook._findings import Location
from ddp_notebook._internals import names

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")


def inside_replica() -> Iterator[FrameType]:
    """The callers up to the replica's own `forward`, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (sources.is_ours(frame.f_code.co_filename) and frame.f_code.co_name == "_attempt"):
        if not sources.is_ours(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def is_torchs(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


def here() -> Location | None:
    """The replica's innermost line that the user wrote, or else that a library other than torch did."""
    return _telling((frame, frame.f_lineno) for frame in inside_replica())


def raised_at(error: BaseException) -> Location | None:
    return _telling(reversed(list(traceback.walk_tb(error.__traceback__))))


def format_error(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not sources.is_ours(f.filename)]
    shown = [
        sources.locate(f.filename, f.lineno or 0, f.name)
        for f in frames
        if f.name not in (names.MODULE_CALL.attribute, names.MODULE_WRAPPED_CALL.attribute)
    ]
    lines = [f"  {at}, in {at.function}\n    {at.source}\n" for at in shown]
    return "".join(["Traceback (most recent call last):\n", *lines, *traceback.format_exception_only(error)])


def defined_at(function: Any) -> Location | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return None if code is None else sources.locate(code.co_filename, code.co_firstlineno, code.co_name)


def returned_at(function: Any, key: str) -> Location | None:
    """The last line of `function` that names `key` in quotes, or else its last `return`."""
    lines = _lines(function)[::-1]
    keyed = [at for at in lines if key and (f'"{key}"' in at.source or f"'{key}'" in at.source)]
    return next(iter(keyed + [at for at in lines if at.source.startswith("return")] + lines), None)


def quoted(*locations: Location | None) -> str:
    """Rows for a message: each line's place and text."""
    return "".join(f"\n    {at}:  {at.source}" for at in present(*locations))


def present(*locations: Location | None) -> tuple[Location, ...]:
    return tuple(dict.fromkeys(at for at in locations if at is not None))


def _telling(lines: Iterable[tuple[FrameType, int]]) -> Location | None:
    theirs = [(frame, line) for frame, line in lines if not sources.is_ours(frame.f_code.co_filename)]
    best = min(theirs, key=lambda entry: (not runs_users_code(entry[0]), is_torchs(entry[0])), default=None)
    return None if best is None else locate(*best)


def naming(function: Any, name: str) -> Location | None:
    """The first line of `function` that uses the attribute `name`."""
    return next((at for at in _lines(function) if f".{name}" in at.source), None)


def _lines(function: Any) -> list[Location]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return []
    numbers = sorted({line for _, line in dis.findlinestarts(code) if line})
    return [sources.locate(code.co_filename, line, code.co_name) for line in numbers]
