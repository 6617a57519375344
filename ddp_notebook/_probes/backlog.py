"""Puts off reading what the probes compute on a GPU, since each read makes the host wait for all queued work."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch

from ddp_notebook._internals import torch_cuda
from ddp_notebook._protocol import outbox
from ddp_notebook._taps.listeners import Listener

T = TypeVar("T")
LIMIT = 256  # reports, at about one a step

_actions: collections.deque[Callable[[], object]] = collections.deque()


class Reading(Generic[T]):
    """A value that is worked out from `tensors`, which nothing may change. Those of the CPU are read at once."""

    def __init__(
        self, tensors: Iterable[torch.Tensor], read: Callable[[], T], after: "Reading[Any] | None" = None
    ) -> None:
        is_put_off = (after is not None and after.is_pending) or any(not tensor.is_cpu for tensor in tensors)
        self._read = read if is_put_off else None
        if self._read is None:
            self._value = read()

    @property
    def is_pending(self) -> bool:
        return self._read is not None

    @property
    def value(self) -> T:
        if self._read is not None:
            self._value, self._read = self._read(), None
        return self._value


def after(readings: Sequence[Reading[Any]], probe: Listener, action: Callable[[], object]) -> None:
    """Runs `action`, which needs the values of `readings`: now if that costs no wait, and otherwise later."""
    if not any(reading.is_pending for reading in readings):
        action()
        return
    _actions.append(probe.guarded(action))
    if len(_actions) >= LIMIT:
        clear()


def clear() -> None:
    while _actions:
        _actions.popleft()()


def may_compute_on(tensor: torch.Tensor) -> bool:
    if is_capturing := torch_cuda.is_capturing(tensor):
        outbox.unwatched("Steps that a CUDA graph captures or replays were not watched.")
    return not is_capturing
