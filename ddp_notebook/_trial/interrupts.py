"""Turns a kernel interrupt into a flag, so that it cannot land between two steps of the event loop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupts:
    def __init__(self) -> None:
        self.count = 0
        self._previous: Any = None

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is not None:
            self._previous = signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)

    @contextlib.contextmanager
    def raising(self) -> Iterator[None]:
        """For a blocking call that an interrupt has to break. It still ends up as the flag."""
        self.__exit__()
        try:
            yield
        except KeyboardInterrupt:
            self.count += 1
        finally:
            self.__enter__()

    def _on_signal(self, *_: object) -> None:
        self.count += 1
