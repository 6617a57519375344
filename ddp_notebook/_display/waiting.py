"""One line of progress, which appears only when work takes long and goes when the work is done."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ddp_notebook._display import notebook
from ddp_notebook._display.wording import clip

Say = Callable[[str], None]

_QUICK = 0.7  # seconds
_REDRAW = 0.2


@contextlib.contextmanager
def progress(title: str) -> Iterator[Say]:
    draw = _NotebookLine() if notebook.kernel() else _draw_in_terminal
    start = time.monotonic()
    due, drawn = start + _QUICK, False

    def say(text: str) -> None:
        nonlocal due, drawn
        now = time.monotonic()
        if now >= due:
            due, drawn = now + _REDRAW, True
            draw(clip(f"{title} ({now - start:.0f} s): {text}".removesuffix(": "), 160))

    try:
        yield say
    finally:
        if drawn:
            draw("")


class _NotebookLine:
    _handle: Any = None

    def __call__(self, line: str) -> None:
        from IPython.display import display

        bundle = {"text/plain": line}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def _draw_in_terminal(line: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True)
