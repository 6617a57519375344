"""One line of progress, which appears only when work takes long and goes when the work is done."""

import contextlib
import functools
import shutil
import sys
import time
from collections.abc import Callable, Iterator

from ddp_notebook._display import notebook
from ddp_notebook._display.wording import clip

Say = Callable[[str], None]

_QUICK = 0.7  # seconds
_REDRAW = 0.2
_BAR = 20  # characters


@contextlib.contextmanager
def progress(title: str) -> Iterator[Say]:
    in_notebook = functools.partial(_draw_in_notebook, notebook.CellOutput(), title)
    draw: Say = in_notebook if notebook.kernel() else _draw_in_terminal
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


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """For work of which the share that is done is known."""
    with progress(title) as say:
        yield lambda share: say(f"{'█' * round(share * _BAR):░<{_BAR}} {share:.0%}")


def _draw_in_notebook(output: notebook.CellOutput, title: str, line: str) -> None:
    output.show({"text/plain": line}, unfinished=f"{title} did not end: the kernel was restarted or died." * bool(line))


def _draw_in_terminal(line: str) -> None:
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1  # padded, since Jupyter's `!` ignores the code that erases
        print(f"\r{line[:width].ljust(width)}\r", end="", file=sys.stderr, flush=True)
