"""A rank's way to the kernel. There is one for the process; the rank's own children have none."""

import collections
import os
import threading
from collections.abc import Callable

from ddp_notebook._protocol.events import Event, Note

Deliver = Callable[[list[Event]], None]

_queued: collections.deque[Event] = collections.deque()
_lock = threading.RLock()
_deliver: Deliver | None = None
_noted: set[str] = set()


def open_to(deliver: Deliver) -> None:
    global _deliver
    _deliver = deliver
    os.register_at_fork(after_in_child=close)


def is_open() -> bool:
    return _deliver is not None


def post(event: Event) -> None:
    """Queue an event for the next `send`, which a beat makes at the latest. Safe inside a finalizer."""
    if _deliver is not None:
        _queued.append(event)


def send(*events: Event) -> None:
    """Deliver what is queued, and `events`, before returning."""
    if deliver := _deliver:
        _queued.extend(events)
        with _lock:
            deliver([_queued.popleft() for _ in range(len(_queued))])


def note(text: str, *, unwatched: bool = False) -> None:
    if text not in _noted:
        _noted.add(text)
        post(Note(text, unwatched))


def unwatched(text: str) -> None:
    """Says what no probe covers."""
    note(text, unwatched=True)


def close() -> None:
    global _deliver
    _deliver = None
