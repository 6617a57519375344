"""Answers pdb's prompts in the ranks from the notebook's own input box, one rank at a time."""

import _thread
import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator

from ddp_notebook._diagnose.state.history import History
from ddp_notebook._protocol.events import Debugging
from ddp_notebook._results.live import PdbAnswer
from ddp_notebook._results.trial import PdbPrompt
from ddp_notebook._trial.interrupts import Interrupts

_SECONDS_BETWEEN_LOOKS = 0.1
_LONGEST_TRANSCRIPT = 20_000  # characters


class _GivenUp(BaseException):
    """The kernel's wait for input swallows an `Exception`."""


@contextlib.contextmanager
def _given_up_when(is_asked: Callable[[], bool], interrupts: Interrupts) -> Iterator[None]:
    """Only a signal's handler can run while the main thread waits for input. No real signal is sent."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_over, is_looking = threading.Event(), threading.Lock()

    def look(*_: object) -> None:
        if not is_over.is_set() and is_looking.acquire(blocking=False):
            try:
                if is_asked():
                    is_over.set()
                    raise _GivenUp
            finally:
                is_looking.release()

    def nudge() -> None:
        while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
            _thread.interrupt_main(signal.SIGURG)

    previous = signal.signal(signal.SIGURG, look)
    (nudger := threading.Thread(target=nudge, name="ddp_notebook prompt", daemon=True)).start()
    with contextlib.suppress(_GivenUp):
        try:
            interrupts.listener = look  # a terminal's wait is broken by real signals alone
            yield
        finally:
            is_over.set()
            interrupts.listener = None
            nudger.join()
            signal.signal(signal.SIGURG, previous)


class Prompts:
    def __init__(self, history: History) -> None:
        self.open: PdbPrompt | None = None
        self._history = history
        self._asking: dict[int, Debugging] = {}
        self._served: int | None = None
        self._transcript, self._numbers = "", itertools.count()
        self._offered: str | None = None

    def add(self, rank: int, event: Debugging) -> None:
        if event.prompt:
            self._asking[rank] = event
        elif not self._history.is_frozen:  # or it is pdb's remark on our own stop
            self._print(event.output)

    def offer(self, answer: PdbAnswer) -> None:
        """From a page that has no input box, since it was loaded after the cell began."""
        if self.open and self.open.number == answer.number:
            self._offered = answer.text

    def next_rank(self) -> int | None:
        """The rank to ask the user about now. Others wait until the one being served has resumed."""
        if self._served is None or not self._history.ranks[self._served].debugging:
            self._asking = {rank: event for rank, event in self._asking.items() if self._history.ranks[rank].debugging}
            self._served = min(self._asking, default=None)
        return self._served if self._served in self._asking else None

    def ask(self, rank: int, goes_on: Callable[[], bool], interrupts: Interrupts) -> str | None:
        """None if the wait was given up. `goes_on` is called several times a second meanwhile."""
        event, answer = self._asking.pop(rank), None
        self._print(event.output)
        self.open = prompt = PdbPrompt(next(self._numbers), f"rank {rank} {event.prompt}", self._transcript)
        try:
            with _given_up_when(lambda: not goes_on() or self._offered is not None, interrupts):
                answer = input(prompt.text)
        except (EOFError, NotImplementedError, OSError):  # as under nbconvert, or with no terminal
            self._history.notes[f"Rank {rank} opened pdb, but nothing here can take input, so it went on."] = None
            answer = "continue"
        answer, self._offered, self.open = self._offered if answer is None else answer, None, None
        self._transcript += f"{prompt.text}{answer or ''}\n"
        return answer

    def _print(self, output: str) -> None:
        if output.strip():
            print(output.rstrip(), flush=True)
            self._transcript = f"{self._transcript}{output.rstrip()}\n"[-_LONGEST_TRANSCRIPT:]
