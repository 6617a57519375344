"""pdb in a rank, with its prompt in the notebook."""

import io
import itertools
import pdb
import queue
import sys
import threading
from types import FrameType, TracebackType
from typing import Any

from ddp_notebook._code import frames, sources
from ddp_notebook._internals import patching
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Debugging, Interrupted
from ddp_notebook._stacks import threads

answers: queue.SimpleQueue[str] = queue.SimpleQueue()
_is_stopping = threading.Event()


def stop() -> None:
    """Every prompt is answered with `quit`, since pdb takes a KeyboardInterrupt and asks again."""
    _is_stopping.set()
    answers.put("quit")


def begin_again() -> None:
    _is_stopping.clear()
    threads.pin_main_stack(None)
    while not answers.empty():
        answers.get()


class _PdbConsole(io.StringIO):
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
        self._console = _PdbConsole()
        super().__init__(stdin=self._console, stdout=self._console, nosigint=True, skip=["ddp_notebook.*"])

    def canonic(self, filename: str) -> str:
        return filename if sources.cell_name(filename) else super().canonic(filename)

    def format_stack_entry(self, frame_lineno: tuple[FrameType, int], lprefix: str = ": ") -> str:
        filename = frame_lineno[0].f_code.co_filename
        entry = super().format_stack_entry(frame_lineno, lprefix)
        return entry.replace(filename, sources.cell_name(filename) or filename, 1)

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        """Without our frames. After an exception it opens on the user's innermost, not on the library's that raised."""
        whole, current = super().get_stack(f, t)
        theirs = (entry for entry in whole if not frames.is_plumbing(entry[0].f_code.co_filename))
        if not (stack := list(itertools.dropwhile(lambda entry: _only_starts_a_rank(entry[0]), theirs))):
            return whole, current
        chosen = (n for n, (each, _) in enumerate(stack) if (each is f if f else frames.runs_users_code(each)))
        return stack, max(chosen, default=len(stack) - 1)

    def stop_here(self, frame: FrameType) -> bool:
        """A step past the end of the user's code does not stop in what our own code calls next."""
        return super().stop_here(frame) and any(map(frames.runs_users_code, frames.outward(frame)))

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        outbox.send(Debugging(True))
        try:
            super().interaction(frame, traceback)
        finally:
            outbox.send(Debugging(False, self._console.take()))


def _only_starts_a_rank(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return not frames.runs_users_code(frame) and (package == "__main__" or package in sys.stdlib_module_names)


def install() -> None:
    patching.replace((sys, "breakpointhook"), _set_trace)
    patching.replace((pdb, "set_trace"), _set_trace)


def post_mortem(traceback: TracebackType | None) -> None:
    debugger = _Debugger()
    debugger.reset()
    debugger.interaction(None, traceback)
    if debugger.quitting:
        outbox.send(Interrupted())


def _set_trace(**_: object) -> None:
    if outbox.is_open():
        _Debugger().set_trace(sys._getframe(1))
    else:
        print("breakpoint() is ignored in a DataLoader worker. Use num_workers=0 to stop here.", file=sys.stderr)
