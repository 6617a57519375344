"""pdb in a rank, with its prompt in the notebook."""

import io
import pdb
import queue
import sys
import threading
from types import FrameType, TracebackType
from typing import Any

from ddp_notebook._code import sources
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Debugging

answers: queue.SimpleQueue[str] = queue.SimpleQueue()
_is_stopping = threading.Event()


def stop() -> None:
    """Every prompt is answered with `quit`, since pdb takes a KeyboardInterrupt and asks again."""
    _is_stopping.set()
    answers.put("quit")


def begin_again() -> None:
    _is_stopping.clear()
    while not answers.empty():
        answers.get()


class _Console(io.StringIO):
    """Collects what pdb prints, and sends it when pdb asks for a line."""

    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        if _is_stopping.is_set():
            return "quit\n"
        output, _, prompt = self.take().rpartition("\n")
        outbox.send(Debugging(True, output, prompt or "> "))
        return answers.get() + "\n"


class _Debugger(pdb.Pdb):
    def __init__(self) -> None:
        self._console = _Console()
        super().__init__(stdin=self._console, stdout=self._console, nosigint=True, skip=["ddp_notebook.*"])

    def canonic(self, filename: str) -> str:
        return filename if sources.cell_name(filename) else super().canonic(filename)

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        outbox.send(Debugging(True))
        try:
            super().interaction(frame, traceback)
        finally:
            outbox.send(Debugging(False, self._console.take()))


def install() -> None:
    sys.breakpointhook = pdb.set_trace = _set_trace


def post_mortem(traceback: TracebackType | None) -> None:
    """Opens on the user's innermost frame, not on the library's that raised."""
    while traceback is not None and traceback.tb_next and sources.is_ours(traceback.tb_frame.f_code.co_filename):
        traceback = traceback.tb_next
    below, link = 0, traceback
    while link is not None:
        below = 0 if sources.is_users(link.tb_frame.f_code.co_filename) else below + 1
        link = link.tb_next
    debugger = _Debugger()
    debugger.reset()
    if below:
        debugger.cmdqueue.append(f"up {below}")
    debugger.interaction(None, traceback)


def _set_trace(**_: object) -> None:
    if outbox.is_open():
        _Debugger().set_trace(sys._getframe(1))
    else:
        print("breakpoint() is ignored in a DataLoader worker. Use num_workers=0 to stop here.", file=sys.stderr)
