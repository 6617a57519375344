"""Works out what a file operation is about to destroy or make, and has that kept and noted first."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from ddp_notebook._files import authorship, caches, store, writers
from ddp_notebook._files.earlier import EarlierVersions, Need
from ddp_notebook._files.journal import (
    UNFINISHED,
    VERSION,
    Began,
    Journal,
    OthersWrite,
    PathState,
    Remark,
)
from ddp_notebook._files.plan import GuardPlan
from ddp_notebook._internals import seccomp

T = TypeVar("T")
EXCHANGE = 2  # a flag of a rename


class FileOperation(NamedTuple):
    """Paths are absolute, with the links resolved that the call follows.

    The kinds are those of `seccomp.HEARD`, and "share", which hands a file to a library whose writes are not heard.
    """

    kind: str
    path: str
    other: str = ""  # the new name, or a link's target
    flags: int = 0
    is_by_descriptor: bool = False  # it reaches the file that has the path now, even if another takes its place


class StoreClosed(Exception):
    """Live ranks can write between two cells."""


class Keeper:
    def __init__(self, plan: GuardPlan, guarded: Collection[int], inotify: int | None = None) -> None:
        """Without `inotify`, the changes come from a guard that hears only some."""
        self.plan, self._store, self._is_exact = plan, Path(plan.store), inotify is not None
        self._ours = tuple(os.path.join(os.path.realpath(each), "") for each in (self._store.parent, plan.scratch))
        self.journal, self._writers = Journal(self._store, stays_open=self._is_exact), writers.OpenWriters()
        self.authorship = authorship.Authorship(self.journal, self._writers, plan.machine, inotify)
        self._earlier = EarlierVersions(plan, self.journal, self._writers, self.authorship)
        self._guarded, self._known_caches = guarded, list[str]()
        self._caller, self._introduced = 0, 0

    def ignores(self, operation: FileOperation) -> bool:
        is_a_move = operation.kind in ("rename", "link")
        return self._ignores(operation.path) and (not is_a_move or self._ignores(operation.other))

    def before(self, caller: int, operation: FileOperation) -> str:
        """Returns the private file to open instead, if any. An OSError refuses the change."""

        def work() -> str:
            self._caller, self._earlier.is_by_descriptor = caller, operation.is_by_descriptor
            self.authorship.catch_up(caller)
            if operation.kind in ("open", "resize"):
                self._earlier.spare_what_is_arriving(operation.path)
            return _HANDLERS[operation.kind](self, operation) or ""

        try:
            return self.held(work)
        except OSError as error:
            self.remark(Remark("refused" if self.plan.is_strict else "unheard", f"{operation.path}: {error.strerror}"))
            if self.plan.is_strict:
                raise
            return ""

    def held(self, work: Callable[[], T]) -> T:
        """Works with the journal to itself."""
        if not (self._introduced and self._is_exact) and not os.path.exists(self.plan.store):
            raise StoreClosed
        with self.journal as journal:
            if journal.remarks["closed"] or journal.is_removed:
                raise StoreClosed
            if self._introduced < len(self._guarded):
                self._begin()
            return work()

    def remark(self, *remarks: Remark) -> None:
        def write() -> None:
            for remark in remarks:
                if remark.text not in self.journal.remarks[remark.of]:
                    self.journal.write(remark)

        with contextlib.suppress(OSError, StoreClosed):
            self.held(write)

    def take_over(self, earlier: "Keeper") -> None:
        """Live ranks go on writing to the files that an earlier cell has opened."""
        self._known_caches = list(earlier.journal.remarks["cache"]) or earlier._known_caches
        for writing in list(earlier.journal.writing.values()) if self.plan.undoes != "never" else ():
            if writing.opens and (now := PathState.of(writing.path)).number == writing.number:
                was_appended = earlier.journal.layers.get(writing.path, [None])[-1]
                flags = os.O_APPEND if was_appended and was_appended.kept in ("", "size", "link") else 0
                for _ in range(writing.opens) if self._writers.exist(writing.path, now) is not False else ():
                    with contextlib.suppress(OSError, StoreClosed):
                        self.before(0, FileOperation("inherit", writing.path, flags=flags))

    def _begin(self) -> None:
        if not self.journal.began:
            (self._store / UNFINISHED).touch()
            store.reserve(self._store, blocks=16)
            for folder in {*caches.folders(), *self._known_caches}:
                self.journal.write(Remark("cache", folder))
        self.journal.write(Began(VERSION, self.plan.undoes, tuple(self._guarded)))
        self._introduced = len(self._guarded)

    def _ignores(self, path: str) -> bool:
        return f"{path}/".startswith(self._ours) or f"/{store.ANNEX}" in path or caches.is_nobodys(path)

    def _open(self, operation: FileOperation) -> str | None:
        path, flags, now = operation.path, operation.flags, PathState.of(operation.path)
        is_writable = bool(flags & (os.O_WRONLY | os.O_RDWR))
        if now.kind == "none":
            if flags & os.O_CREAT and self._earlier.keep("touch", path, now):
                self.authorship.begin(self._caller, path, now, is_open=is_writable)
            return None
        if now.kind != "file" or flags & os.O_EXCL or not (is_writable or flags & os.O_TRUNC):
            return None
        if not os.access(path, os.W_OK):
            return None
        # If it can be read too, a mapping can change it anywhere. Only a filter hears it being cut short.
        is_plain = flags & os.O_WRONLY and self._is_exact and os.lstat(path).st_nlink == 1
        is_added_to = flags & os.O_APPEND and (is_plain or now.size >= store.SMALL)
        need: Need = "rewrite" if flags & os.O_TRUNC else "append" if is_added_to else "edit"
        if path in self.journal.remarks["private"] and not authorship.is_the_trials(self.journal, path, now):
            return store.place(self._store, "after", path)
        others = self._earlier.others(path, now)
        # An empty file that is not appended to may be a lock, which all must share.
        is_a_log = others and all(each.is_log for each in others)
        is_no_lock = flags & os.O_APPEND or (now.size and need == "rewrite")
        if is_a_log and is_no_lock and self.plan.undoes != "never" and self._is_exact and seccomp.can_swap_files():
            return self._earlier.private_file(path, now)
        self._write(need, path, now, others, is_open=is_writable)
        return None

    def _inherit(self, operation: FileOperation) -> None:
        need: Need = "append" if operation.flags else "edit"
        self._write(need, operation.path, PathState.of(operation.path), [], is_open=True)

    def _resize(self, operation: FileOperation) -> None:
        if (now := PathState.of(operation.path)).kind == "file":
            self._write("edit", operation.path, now, self._earlier.others(operation.path, now), is_open=False)

    def _write(self, need: Need, path: str, now: PathState, others: list[writers.OpenWriter], is_open: bool) -> None:
        if not all(each.is_log or each.is_idle for each in others):
            self.journal.write(OthersWrite(now.number, "during"))
        if self._earlier.keep(need, path, now, is_held=bool(others)):
            self.authorship.begin(self._caller, path, PathState.of(path), is_open=is_open)

    def _share(self, operation: FileOperation) -> None:
        if self._earlier.keep("touch", operation.path, now := PathState.of(operation.path)) and now.kind == "none":
            self.authorship.begin(0, operation.path, now, is_open=False)
        elif now.kind == "file" and not (entry := self.journal.layers[operation.path][-1]).kept:
            self._earlier.note(entry, "lost" if entry.was.kind == "file" else "")

    def _permit(self, operation: FileOperation) -> None:
        if (now := PathState.of(operation.path)).kind in ("file", "folder"):
            self._earlier.keep("touch", operation.path, now)

    def _date(self, operation: FileOperation) -> None:
        self._permit(operation)
        if (now := PathState.of(operation.path)).kind == "file":
            self.authorship.begin(self._caller, operation.path, now, is_open=False)

    def _make(self, operation: FileOperation) -> None:
        if (now := PathState.of(operation.path)).kind == "none" and self._earlier.keep("touch", operation.path, now):
            made = PathState("link", target=operation.other) if operation.other else PathState("other")
            self.authorship.move("", operation.path, made)

    def _remove(self, operation: FileOperation) -> None:
        if (now := PathState.of(operation.path)).kind != "none":
            self._earlier.keep("remove", operation.path, now)
            self.authorship.forget(operation.path, now)

    def _rename(self, operation: FileOperation) -> None:
        old, new = operation.path, operation.other
        if not os.path.lexists(old) or not os.path.isdir(os.path.dirname(new)) or f"{new}/".startswith(f"{old}/"):
            return
        moves = list(_moves(old, new)) + (list(_moves(new, old)) if operation.flags & EXCHANGE else [])
        if not self._ignores(new):
            self._earlier.keep("displace" if (now := PathState.of(new)).kind != "none" else "touch", new, now)
        for source, target, now in moves:
            is_kept = self._ignores(source) or self._earlier.keep("displace", source, now)
            if not self._ignores(target):
                # What is behind a link that the folder will replace is not in the way.
                self._earlier.entry(target, PathState.of(target) if os.path.realpath(new) == new else PathState())
                if is_kept and now.kind != "folder":
                    self._earlier.renaming(source, target, now)
                    self.authorship.move(source, target, now)
            if now.kind == "folder":
                self.authorship.forget(source, now)
                self.authorship.forget(target, now)

    def _link(self, operation: FileOperation) -> None:
        old, new = operation.path, operation.other
        now = PathState.of(old, follow=old.startswith("/proc/"))  # as of a file that has no name yet
        if now.kind in ("none", "folder") or os.path.lexists(new) or self._ignores(new):
            return
        if self._earlier.keep("touch", new, PathState()) and (
            self._ignores(old) or self._earlier.keep("displace", old, now)
        ):
            self.authorship.move(old, new, now)
            if self._ignores(old):
                self.authorship.begin(self._caller, new, now, is_open=False)


_HANDLERS: dict[str, Callable[[Keeper, FileOperation], str | None]] = {
    "open": Keeper._open,
    "inherit": Keeper._inherit,
    "resize": Keeper._resize,
    "share": Keeper._share,
    "permit": Keeper._permit,
    "date": Keeper._date,
    "make": Keeper._make,
    "symlink": Keeper._make,
    "remove": Keeper._remove,
    "rename": Keeper._rename,
    "link": Keeper._link,
}


def _moves(old: str, new: str) -> Iterator[tuple[str, str, PathState]]:
    yield old, new, (now := PathState.of(old))
    for name in os.listdir(old) if now.kind == "folder" else ():
        yield from _moves(f"{old}/{name}", f"{new}/{name}")
