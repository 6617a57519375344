"""Turns a kernel interrupt into a flag, so that it cannot land between two steps of the event loop."""

import signal
import threading
from collections.abc import Callable
from typing import Any


class Interrupts:
    def __init__(self) -> None:
        self.count = 0
        self.listener: Callable[[], None] | None = None  # called inside the signal's handler
        self._previous: Any = None

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is not None:
            self._previous = signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)

    def note_stop(self) -> None:
        """The Stop button and pdb's `quit` count as a first interrupt, and never as an impatient second."""
        self.count = max(self.count, 1)

    def _on_signal(self, *_: object) -> None:
        self.count += 1
        if self.listener:
            self.listener()
