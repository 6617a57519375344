"""Reports which files a rank opens, and between which collectives."""

import collections
import os
import socket
import threading
import time
from typing import Any, Literal

import torch.distributed as dist

from ddp_notebook import _remote
from ddp_notebook._code import frames, syntax
from ddp_notebook._diagnose.faults.races import Accessed
from ddp_notebook._files import guard
from ddp_notebook._files.caches import Caches
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import callers, calls
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.files import files
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run

_MOST = {"read": 512, "old": 128, "write": 512, "lock": 64}  # reports; `old` is for files from before the rank began
_MOST_FOR_A_FILE = 16
_CODE = (".py", ".pyc", ".so", ".lock")


class Accesses(Listener):
    name = "file"

    def __init__(self) -> None:
        self._caches = Caches()
        self._since, self._host = time.time() - 1, socket.gethostname()
        self._counts: collections.Counter[object] = collections.Counter()
        self._waited_at = -1  # the collectives so far, when the rank last took a lock or waited in some other way

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), collectives]

    @run.cell_began.hear
    def _begin_again(self) -> None:
        self._counts.clear()
        self._since, self._waited_at = time.time() - 1, -1

    @calls.synchronising.hear
    def _on_wait(self, *arguments: object) -> None:
        if threading.current_thread() is threading.main_thread() and not _is_routine():
            self._waited_at = collectives.entered

    @files.locking.hear
    def _on_lock(self, descriptor: int, *_: object) -> None:
        self._waited_at = collectives.entered
        if isinstance(descriptor, int) and os.path.exists(f"/dev/fd/{descriptor}"):
            self._report("lock", guard.path_of(descriptor))

    @files.opening.hear
    def _on_open(self, path: Any, mode: str | None, flags: int) -> None:
        if not isinstance(path, (str, bytes, os.PathLike)) or (name := os.fsdecode(path)).endswith(_CODE[:3]):
            return
        if flags & os.O_EXCL:
            if "lock" in name.lower():
                self._waited_at = collectives.entered
        elif flags & os.O_TRUNC:
            if not os.path.isdir(name):  # tempfile opens a folder, with an opener that makes a file of its own in it
                self._report("write", name)
        elif not flags & (os.O_WRONLY | os.O_RDWR) and mode is not None:
            self._report("read", name)

    @files.rewriting.hear
    def _on_native_write(self, path: str) -> None:
        self._report("write", path)

    def _report(self, how: Literal["read", "write", "lock"], name: str) -> None:
        if threading.current_thread() is not threading.main_thread() or "\0" in name or name.endswith(_CODE):
            return
        sort = "old" if how == "read" and self._is_old(name) else how
        path = os.path.realpath(name)
        if self._counts[sort] >= _MOST[sort] or self._caches.hold(path) or _remote.is_ours(path):
            return
        if how == "write":
            files.saving.send()
        places, entered = frames.users_places(frames.current_stack()), collectives.entered
        if not places or self._counts[how, path] >= _MOST_FOR_A_FILE:
            return
        if how != "lock" and (self._waited_at == entered or any(syntax.polls_for_files(file) for file, *_ in places)):
            return
        self._counts.update([sort, (how, path)])
        after = collectives.entered_by_all, entered
        is_bookkeeping = not entered and not dist.is_initialized() and not frames.runs_users_code(callers.innermost())
        outbox.send(Accessed(self._host, path, how, after, threads.site_of(places), is_bookkeeping))

    def _is_old(self, name: str) -> bool:
        try:
            return os.stat(name).st_mtime < self._since
        except OSError:
            return False


def _is_routine() -> bool:
    """A loader's workers and a progress bar take locks too, and no peer has a part in those."""
    caller = callers.innermost()
    if frames.runs_users_code(caller):
        return False
    return "/distributed/" not in caller.f_code.co_filename or caller.f_code.co_name.startswith("_")
