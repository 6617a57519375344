"""Answers pdb's prompts in the ranks from the notebook's own input box, one rank at a time."""

import _thread
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from ddp_notebook._diagnose.state.history import History
from ddp_notebook._protocol.events import Debugging

_SECONDS_BETWEEN_LOOKS = 0.1


class _GivenUp(BaseException):
    """The kernel's wait for input swallows an `Exception`."""


@contextlib.contextmanager
def given_up_when(is_asked: Callable[[], bool]) -> Iterator[None]:
    """Only a signal's handler can run while the main thread waits for input. No real signal is sent."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_over, is_looking = threading.Event(), threading.Lock()

    def look(*_: object) -> None:
        if not is_over.is_set() and is_looking.acquire(blocking=False):
            if is_asked():
                raise _GivenUp
            is_looking.release()

    def nudge() -> None:
        while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
            _thread.interrupt_main(signal.SIGURG)

    previous = signal.signal(signal.SIGURG, look)
    (nudger := threading.Thread(target=nudge, name="ddp_notebook prompt", daemon=True)).start()
    with contextlib.suppress(_GivenUp):
        try:
            yield
        finally:
            is_over.set()
            nudger.join()
            signal.signal(signal.SIGURG, previous)


class Prompts:
    def __init__(self, history: History) -> None:
        self._history = history
        self._asking: dict[int, Debugging] = {}
        self._served: int | None = None

    def add(self, rank: int, event: Debugging) -> None:
        if event.prompt:
            self._asking[rank] = event
        elif event.output.strip():
            print(event.output.rstrip())

    def next_rank(self) -> int | None:
        """The rank to ask the user about now. Others wait until the one being served has resumed."""
        if self._served is None or not self._history.ranks[self._served].debugging:
            self._served = min(self._asking, default=None)
        return self._served if self._served in self._asking else None

    def ask(self, rank: int) -> str:
        event = self._asking.pop(rank)
        if event.output:
            print(event.output, flush=True)
        try:
            return input(f"rank {rank} {event.prompt}")
        except (EOFError, NotImplementedError, OSError):  # as under nbconvert, or with no terminal
            self._history.notes[f"Rank {rank} opened pdb, but nothing here can take input, so it went on."] = None
            return "continue"
