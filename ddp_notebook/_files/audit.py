"""One audit hook for all who listen, since Python calls every hook for each look at a frame or an id."""

import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

Mark = Callable[[Callable[..., Any]], Callable[..., Any]]
_hearers: dict[str, list[Callable[..., object]]] = {}
_busy = threading.local()


def listen(hearers: Mapping[str, Callable[..., object]], mark: Mark) -> None:
    """Each gets its event's arguments, for good. `mark` hides the hook from a compiler."""
    if not _hearers:
        sys.addaudithook(mark(_hear))
    for event, hearer in hearers.items():
        _hearers.setdefault(event, []).append(hearer)


def unheard(hearer: Callable[..., object], *arguments: object) -> None:
    """Calls a hearer so that what it does to files is told to nobody."""
    if not getattr(_busy, "now", False):
        _busy.now = True
        try:
            hearer(*arguments)
        finally:
            _busy.now = False


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _hearers:
        for hearer in _hearers[event]:
            unheard(hearer, *arguments)
