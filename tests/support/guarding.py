"""Guards a forked function as a supervisor guards a rank. Without torch, it takes milliseconds."""

import contextlib
import os
import signal
import traceback
from multiprocessing import Pipe
from pathlib import Path

import pytest

from ddp_notebook._files import guard, stores
from ddp_notebook._files.listening import CallListener
from ddp_notebook._files.plan import GuardPlan
from ddp_notebook._internals import forking, linux_calls, seccomp

needs_the_filter = pytest.mark.skipif(not seccomp.prepare(), reason="needs Linux 5.5")


class Guarded:
    """Runs `work(pause)`. At each `pause()` it waits for `go_on`, so that a test can write in between."""

    def __init__(self, work, undoes="always", *, filters=True, **limits):
        self.folder, self._undoes = stores.named(stores.new_name()), undoes
        self._listener = CallListener(linux_calls.new_inotify())
        self._listener.follow(GuardPlan(str(self.folder), undoes, str(self.folder), notes_connections=True, **limits))
        self._pipe, theirs = Pipe()
        self.pid = forking.fork()
        if not self.pid:
            self._serve(work, theirs, filters)
        theirs.close()
        self._listener.start()
        self._wait()

    def _serve(self, work, pipe, filters):
        def pause():
            with contextlib.suppress(OSError):  # a call that is heard, as any signal through a file would be
                os.mkdir(os.getcwd())
            pipe.send("")
            pipe.recv()

        try:
            os.setsid()
            if not filters:
                seccomp.install = lambda: None
            self._listener.leave()
            self._listener.join()
            guard.install(lists=True)
            work(pause)
        except BaseException:
            pipe.send(traceback.format_exc())
        finally:
            os._exit(0)

    def _wait(self):
        try:
            error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.is_paused = False
        else:
            assert not error, error
            self.is_paused = True

    def go_on(self, *, waits=True):
        self._pipe.send("")
        if waits:
            self._wait()
        return self

    def kill(self):
        """It and its listener end, and nothing is put back, as when the machine dies."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self._listener.close()
        return self

    def end(self):
        self.report = stores.close(self.kill().folder, self._undoes)
        return self.report.files


def guarded(work, undoes="always", **options):
    return Guarded(lambda pause: work(), undoes, **options).end()


def tree(folder="."):
    """Every path with all that an undo must put back."""

    def described(path):
        status = path.lstat()
        if path.is_symlink():
            return path.readlink()
        return (path.read_bytes(), status.st_mode, status.st_mtime_ns) if path.is_file() else status.st_mode

    return {str(path): described(path) for path in Path(folder).rglob("*")}


def kept(files, side="before"):
    """The contents of one side of the store."""
    return [
        path.read_bytes() for top in Path(files.folder).glob(f"{side}*") for path in top.rglob("*") if path.is_file()
    ]


def names(paths):
    return [os.path.relpath(path) for path in paths]
