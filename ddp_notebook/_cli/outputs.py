"""Where a command writes its result, without replacing a file of the user's."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ddp_notebook._errors import WrongCall
from ddp_notebook._results import saved

STDOUT = "-"
# As `picture.lay_out` leaves it. Graphviz itself, and any editor, begin the file otherwise.
_OUR_PICTURE = re.compile(rb'(?s)<svg font-family=.*<g id="n0" class="node')
_HEAD_BYTES = 2**16


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what the user's code prints, natively too, out of the JSON or SVG."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def destination(named: str | None) -> str | None:
    """Absolute, since the user's code may change folder."""
    if named is None or named == STDOUT:
        return named
    _require_room(path := Path(os.path.abspath(os.path.expanduser(named))))
    return str(path)


def _require_room(path: Path) -> None:
    """A flag whose value was forgotten takes the next word, which is often the user's script."""
    if not os.path.isdir(path.parent):
        raise WrongCall(f"Cannot write {path}: its folder is not there. Create it, or name another file.")
    if os.path.isdir(path):
        raise WrongCall(f"Cannot write {path}: it is a folder. Name a file in it.")
    if not os.path.isfile(path):
        return
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise WrongCall(f"Cannot tell what {path} holds: {error.strerror}. Name another file.") from error
    if head and not saved.begins_as_ours(head) and not _OUR_PICTURE.match(head):
        raise WrongCall(
            f"{path} is not a ddp_notebook result, so it is not replaced. "
            "The word after --json or --svg is the file to write: name a new one there."
        )


def write(destination: str, text: str) -> None:
    if destination == STDOUT:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.flush()
        return
    _require_room(Path(destination))  # the user's code may have made it since
    try:
        Path(destination).write_text(text, encoding="utf-8")
    except OSError as error:
        raise WrongCall(f"Cannot write {destination}: {error.strerror}. Name a file in a writable folder.") from error
