"""Lets the kernel see which object a check is working on, so that a crash or a hang can be named."""

import ctypes
import mmap
import time
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ddp_notebook._check.child.inheritance import Inheritance


class Accident(NamedTuple):
    """How an earlier attempt ended while it was in some step."""

    cause: Literal["crash", "hang", "endless"]
    description: str


class KnownAccident(Exception):
    """Raised in place of a step that ended an earlier attempt."""

    def __init__(self, accident: Accident) -> None:
        super().__init__(accident.description)
        self.accident = accident


class Unwind(BaseException):
    """Ours, passing through user code, so `except Exception` there must not catch it."""


class OutOfTime(Unwind):
    pass


class NeedsCopies(Unwind):
    """A hook may have failed only because a large file was read-only. The next attempt copies it."""


class Watch:
    """Numbers the steps that run user code, in memory that a forked child shares with its parent.

    Each attempt takes the same steps in the same order, so a number names the same step in the
    next attempt, even where its object exists only while it is being serialized.
    """

    _REPEATS = 2  # accidents with one type, after which its other instances are not tried

    def __init__(self, seconds: float, accidents: Mapping[int, Accident], *, isolated: bool) -> None:
        self.isolated = isolated
        self._deadline = time.monotonic() + seconds
        self._accidents = accidents
        self._by_type: dict[int, list[Accident]] = {}
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("q")
        self.inheritance: Inheritance | None = None  # in the child

    @property
    def address(self) -> int:
        """That of the shared memory."""
        return ctypes.addressof(ctypes.c_char.from_buffer(self._shared))

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def position(self) -> tuple[int, int]:
        """The step in progress (0 for none), and how many have begun."""
        return self._shared[0], self._shared[1]

    def enter(self, kind: type | None = None) -> int:
        """Begin a step on an object of type `kind`. Pass the result to `leave`."""
        shared = self._shared
        shared[1] = step = shared[1] + 1
        if self._accidents:
            earlier = self._by_type.setdefault(id(kind), [])
            if step in self._accidents:
                earlier.append(self._accidents[step])
                raise KnownAccident(earlier[-1])
            if kind and len(earlier) >= self._REPEATS:
                raise KnownAccident(earlier[-1])
        if time.monotonic() > self._deadline:
            raise OutOfTime
        outer, shared[0] = shared[0], step
        return outer

    def leave(self, outer: int) -> None:
        self._shared[0] = outer
