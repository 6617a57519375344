"""Reports which files a rank opens, and between which collectives."""

import collections
import os
import socket
import stat
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any, Literal

import torch.distributed as dist

from ddp_notebook import _remote
from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.races import Accessed, AccessedInBulk, checksum, kind_of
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
_MOST_FOR_A_FILE, _MOST_SEEN, _MOST_KINDS, _MOST_PATHS = 16, 8, 4096, 65_536
_CODE = (".py", ".pyc", ".so")


@dataclass
class _Unreported:
    """What becomes an `AccessedInBulk` at the end."""

    first: int
    last: int
    paths: set[int] | None


class Accesses(Listener):
    name = "file"

    def __init__(self) -> None:
        self._caches = Caches()
        self._since, self._host = time.time() - 1, socket.gethostname()
        self._counts: collections.Counter[object] = collections.Counter()
        self._waited_at = -1  # the collectives so far, when the rank last took a lock or waited in some other way
        self._own: set[str] = set()  # the files that it has written
        self._seen: tuple[int, set[str]] = -1, set()  # since that collective, others' new files that it has found
        self._claims: collections.deque[str] = collections.deque(maxlen=4)  # what it has made, and only one rank could
        self._latest: dict[tuple[str, str], Accessed] = {}  # of each file that it has opened too often to report
        self._in_bulk: dict[tuple[str, Literal["read", "write"]], _Unreported] = {}

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), collectives]

    @run.cell_began.hear
    def _begin_again(self) -> None:
        self._counts.clear()
        self._since, self._waited_at = time.time() - 1, -1

    @run.ended.hear
    def _on_end(self, failed: bool) -> None:
        while self._latest:
            outbox.post(self._latest.popitem()[1])
        while self._in_bulk:
            key, each = self._in_bulk.popitem()
            paths = None if each.paths is None else frozenset(each.paths)
            outbox.post(AccessedInBulk(self._host, *key, each.first, each.last, paths))

    @calls.synchronising.hear
    def _on_wait(self, *arguments: object) -> None:
        if _is_main() and not _is_routine():
            self._waited_at = collectives.entered

    @files.locking.hear
    def _on_lock(self, descriptor: int, *_: object) -> None:
        self._waited_at = collectives.entered
        if isinstance(descriptor, int) and os.path.exists(f"/dev/fd/{descriptor}"):
            self._report("lock", guard.path_of(descriptor))

    @files.opening.hear
    def _on_open(self, path: Any, mode: str | None, flags: int) -> None:
        if not isinstance(path, (str, bytes, os.PathLike)) or (name := os.fsdecode(path)).endswith(_CODE):
            return
        if flags & os.O_CREAT and len(self._own) < _MOST["write"]:
            self._own.add(os.path.realpath(name))
        if flags & os.O_EXCL:
            self._on_claim(name)
        elif flags & os.O_TRUNC:
            if not os.path.isdir(name):  # tempfile opens a folder, with an opener that makes a file of its own in it
                self._report("write", name)
        elif not flags & (os.O_WRONLY | os.O_RDWR) and mode is not None:
            self._report("read", name)
            self._on_look(True, name)

    @files.claiming.hear
    def _on_claim(self, path: Any, *_: object) -> None:
        if isinstance(path, (str, os.PathLike)) and "\0" not in os.fspath(path):
            self._claims.append(os.path.realpath(path))

    @files.removing.hear
    def _on_removal(self, path: Any, *_: object) -> None:
        """What a rank claims and then removes is a lock."""
        if self._claims and isinstance(path, (str, os.PathLike)) and (real := os.path.realpath(path)) in self._claims:
            self._claims.remove(real)
            self._report("lock", real)

    @calls.looked_for.hear
    def _on_look(self, is_there: bool, path: Any, *_: object) -> None:
        """Having found a file that a peer has just made, the rank comes after all that the peer did before."""
        if not (is_there and isinstance(path, (str, os.PathLike)) and _is_main() and _is_asked_for()):
            return
        if self._seen[0] != collectives.entered:
            self._seen = collectives.entered, set()
        real: str = os.path.realpath(path)
        if len(self._seen[1]) < _MOST_SEEN and real not in self._own and not self._is_old(real) and _is_a_file(real):
            self._seen[1].add(real)

    @files.listing.hear
    def _on_listing(self, folder: Any) -> None:
        if isinstance(folder, (str, os.PathLike)) and _is_asked_for() and os.path.isdir(folder):
            for name in os.listdir(folder)[:64]:
                self._on_look(True, os.path.join(folder, name))

    @files.rewriting.hear
    def _on_native_write(self, path: str) -> None:
        self._report("write", path)

    @calls.natively_reading.hear
    def _on_native_read(self, path: object, *_: object) -> None:
        if isinstance(path, (str, os.PathLike)):
            self._report("read", os.fsdecode(path))

    def _report(self, how: Literal["read", "write", "lock"], name: str) -> None:
        if not (_is_main() or how == "write") or "\0" in name or name.endswith(_CODE):
            return None
        sort = "old" if how == "read" and self._is_old(name) else how
        path = os.path.realpath(name)
        is_one_too_many = self._counts[sort] >= _MOST[sort]
        if is_one_too_many and how == "read":  # most often of a data set, so this must be quick
            return self._sum_up(kind_of(path), path, how)
        if self._caches.hold(path) or _remote.is_ours(path):
            return None
        if how == "write" and not os.path.isdir(os.path.dirname(path)):  # it is about to fail
            return None
        if is_one_too_many or not _is_main():
            return self._sum_up(kind_of(path) if _is_main() else path, path, how) if how == "write" else None
        if how == "write":
            self._own.add(path)
            files.saving.send()
        places, entered = frames.current_places(), collectives.entered
        if not places or (how != "lock" and self._waited_at == entered):
            return None
        after = collectives.entered_by_all, entered
        is_bookkeeping = not entered and not dist.is_initialized() and not frames.runs_users_code(callers.innermost())
        seen = tuple(sorted(self._seen[1] - {path})) if self._seen[0] == entered else ()
        site, claims = threads.site_of(places), tuple(self._claims)
        event = Accessed(self._host, path, how, after, site, is_bookkeeping, claims, seen)
        if self._counts[how, path] >= _MOST_FOR_A_FILE:
            self._latest[how, path] = event
            return None
        self._counts.update([sort, (how, path)])
        return outbox.send(event)

    def _sum_up(self, kind: str, path: str, how: Literal["read", "write"]) -> None:
        if (kind, how) not in self._in_bulk and len(self._in_bulk) == _MOST_KINDS:
            return
        now = collectives.entered_by_all
        each = self._in_bulk.setdefault((kind, how), _Unreported(now, now, set()))
        each.last = now
        self._counts[how, "in bulk"] += 1
        if each.paths is not None and self._counts[how, "in bulk"] <= _MOST_PATHS:
            each.paths.add(checksum(path))
        else:
            each.paths = None

    def _is_old(self, name: str) -> bool:
        try:
            return os.stat(name).st_mtime < self._since
        except OSError:
            return False


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_a_file(path: str) -> bool:
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except OSError:
        return False


def _is_asked_for() -> bool:
    """By the user's own code, perhaps through the standard library."""
    modules = ((frame, str(frame.f_globals.get("__name__")).partition(".")[0]) for frame in frames.callers())
    asker = next((frame for frame, name in modules if name not in sys.stdlib_module_names), None)
    return asker is not None and frames.runs_users_code(asker)


def _is_routine() -> bool:
    """A loader's workers and a progress bar take locks too, and no peer has a part in those."""
    caller = callers.innermost()
    if frames.runs_users_code(caller):
        return False
    return "/distributed/" not in caller.f_code.co_filename or caller.f_code.co_name.startswith("_")
