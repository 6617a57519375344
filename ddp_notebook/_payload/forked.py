"""Packs in a forked copy of the kernel, where an object's own `__getstate__` cannot reach the original."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar

import psutil

from ddp_notebook._files import descriptors
from ddp_notebook._internals import forking, torch_pickling

T = TypeVar("T")
_SECONDS_IDLE = 10.0  # with no use of the processor, after which the child is taken to wait for a thread that it lacks


class Impossible(Exception):
    """The work cannot be done in a child. The message says why."""


class Failed(Exception):
    """The work raised. The message is that exception's type and text."""


def run(work: Callable[[], T], output: int) -> T:
    """Of the files that are open, the child can write only to the descriptor `output`."""
    reader, writer = Pipe(duplex=False)
    with reader, writer, tempfile.TemporaryDirectory(prefix="ddp_notebook-", ignore_cleanup_errors=True) as scratch:
        try:
            pid = forking.fork()
        except (OSError, RuntimeError) as error:
            raise Impossible(f"this process cannot fork ({error})") from error
        if not pid:
            _serve(work, output, scratch, writer)
        try:
            writer.close()
            error_text, value = _await(pid, reader)
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    if error_text:
        raise Failed(error_text)
    result: T = value
    return result


def _serve(work: Callable[[], Any], output: int, scratch: str, pipe: Connection) -> NoReturn:
    try:
        gc.disable()  # a collection would run finalizers of the kernel's garbage
        signal.set_wakeup_fd(-1)
        descriptors.silence()
        descriptors.detach(scratch, spared=output)
        torch_pickling.use_one_thread()
        pipe.send_bytes(pickle.dumps(("", work())))
    except BaseException:  # the user's reducers ran
        error = sys.exc_info()[1]
        pipe.send_bytes(pickle.dumps((f"{type(error).__name__}: {error}", None)))
    finally:
        os._exit(0)


def _await(pid: int, pipe: Connection) -> tuple[str, Any]:
    used, since = 0.0, time.monotonic()
    while not pipe.poll(0.5):
        with contextlib.suppress(psutil.Error):
            if (now := sum(psutil.Process(pid).cpu_times()[:2])) != used:
                used, since = now, time.monotonic()
        if time.monotonic() - since > _SECONDS_IDLE:
            raise Impossible("one of its hooks waits for another thread")
    try:
        answer: tuple[str, Any] = pickle.loads(pipe.recv_bytes())
    except (EOFError, OSError):
        return "the process that pickled it died", None
    return answer
