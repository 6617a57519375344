"""Stacks from processes that cannot speak: ones that crashed or hold the GIL, and DataLoader workers.

faulthandler writes them to files from inside a signal handler, and they are read from outside.
"""

import contextlib
import faulthandler
import os
import re
import signal
from pathlib import Path

from ddp_notebook._protocol.events import Thread
from ddp_notebook._stacks import threads

# Ignored by default, so it cannot hurt a child that has since become another program.
DUMP_SIGNAL = signal.SIGURG
_HEADING = re.compile(r"^(Current thread|Thread|Stack)\b.*most recent call first\):$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\x([0-9a-f]{2})|\\u([0-9a-f]{4})|\\U([0-9a-f]{8})")


def file_for(folder: str, pid: int) -> Path:
    return Path(folder, f"{pid}.stack")


def enable(path: Path) -> int:
    """Send this process's crash report, and its answer to DUMP_SIGNAL, to `path`."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.enable(descriptor)
    faulthandler.register(DUMP_SIGNAL, descriptor)
    return descriptor


def enable_with_children(folder: str) -> None:
    def enable_here() -> None:
        with contextlib.suppress(OSError):
            enable(file_for(folder, os.getpid()))

    enable_here()
    os.register_at_fork(after_in_child=enable_here)


def take(path: Path) -> str:
    """The text written to `path` since it was last taken."""
    try:
        text = path.read_text(errors="replace")
        os.truncate(path, 0)
    except OSError:
        return ""
    return text


def parse(text: str, main: str = "main") -> list[Thread]:
    """The threads of one dump: first the one that crashed, if one did and has Python frames, else the main one."""
    parts = _HEADING.split(text)[1:]
    found: list[Thread] = []
    for index, (heading, body) in enumerate(zip(parts[-2::-2], parts[::-2], strict=True)):  # the main one is last
        places = [(_unescape(file), int(line), _unescape(name)) for file, line, name in _FRAME.findall(body)]
        thread = threads.thread(f"thread {index}" if index else main, reversed(places))
        crashed = heading == "Current thread" and "Fatal Python error" in text and bool(thread.users)
        if thread.users or not index:
            found.insert(0 if crashed else len(found), thread)
    return found


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1] or match[2] or match[3], 16)), text)
