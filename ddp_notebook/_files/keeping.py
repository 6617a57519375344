"""Puts a file's earlier version in the store, in the cheapest way that survives the change about to be made."""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from ddp_notebook._files import authorship, caches, store, writers
from ddp_notebook._files.journal import (
    UNFINISHED,
    VERSION,
    Began,
    Earlier,
    Journal,
    Kept,
    OthersWrite,
    PathState,
    Remark,
    Undoes,
    Writing,
)
from ddp_notebook._internals import seccomp

T = TypeVar("T")
# "displace" takes a name from a file that may live on under another.
_Need = Literal["touch", "append", "rewrite", "edit", "remove", "displace"]
DAMAGED = "damaged"  # a file that is in a store once the trial has begun to change something that was there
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


class GuardPlan(NamedTuple):
    store: str
    undoes: Undoes
    scratch: str  # the trial's own temporary folder
    machine: str = ""  # of those that may share the store
    refuses: bool = True  # a change that could not be undone, if it may have to be
    notes_connections: bool = False
    most_copied: int = 2 * 2**30  # bytes, of a file that is opened to be edited in place


class StoreClosed(Exception):
    """Live ranks can write between two cells."""


class Keeper:
    def __init__(self, plan: GuardPlan, guarded: Collection[int], inotify: int | None = None) -> None:
        """Without `inotify`, the changes come from a guard that hears only some."""
        self.plan, self._store, self._is_exact = plan, Path(plan.store), inotify is not None
        self._is_strict = plan.refuses and plan.undoes != "never"
        self._ours = tuple(os.path.join(os.path.realpath(each), "") for each in (self._store.parent, plan.scratch))
        self.journal, self._writers = Journal(self._store, stays_open=self._is_exact), writers.OpenWriters()
        self.authorship = authorship.Authorship(self.journal, self._writers, plan.machine, inotify)
        self._is_by_descriptor = False
        self._guarded, self._earlier_caches = guarded, list[str]()
        self._caller, self._introduced, self._is_damaged = 0, 0, False

    def ignores(self, operation: FileOperation) -> bool:
        is_a_move = operation.kind in ("rename", "link")
        return self._ignores(operation.path) and (not is_a_move or self._ignores(operation.other))

    def before(self, caller: int, operation: FileOperation) -> str:
        """Returns the private file to open instead, if any. An OSError refuses the change."""

        def work() -> str:
            self._caller, self._is_by_descriptor = caller, operation.is_by_descriptor
            self.authorship.catch_up(caller)
            return _HANDLERS[operation.kind](self, operation) or ""

        try:
            return self.held(work)
        except OSError as error:
            self.remark(Remark("refused" if self._is_strict else "unheard", f"{operation.path}: {error.strerror}"))
            if self._is_strict:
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
        journal = self.journal
        with contextlib.suppress(OSError, StoreClosed):
            self.held(lambda: [journal.write(each) for each in remarks if each.text not in journal.remarks[each.of]])

    def take_over(self, earlier: "Keeper") -> None:
        """Live ranks go on writing to the files that an earlier cell has opened."""
        self._earlier_caches = list(earlier.journal.remarks["cache"]) or earlier._earlier_caches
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
            for folder in {*caches.folders(), *self._earlier_caches}:
                self.journal.write(Remark("cache", folder))
        self.journal.write(Began(VERSION, self.plan.undoes, tuple(self._guarded)))
        self._introduced = len(self._guarded)

    def _ignores(self, path: str) -> bool:
        return f"{path}/".startswith(self._ours) or f"/{store.ANNEX}" in path or caches.is_nobodys(path)

    def _open(self, operation: FileOperation) -> str | None:
        path, flags, now = operation.path, operation.flags, PathState.of(operation.path)
        is_writable = bool(flags & (os.O_WRONLY | os.O_RDWR))
        if now.kind == "none":
            if flags & os.O_CREAT and self._keep("touch", path, now):
                self.authorship.begin(self._caller, path, now, is_open=is_writable)
            return None
        if now.kind != "file" or flags & os.O_EXCL or not (is_writable or flags & os.O_TRUNC):
            return None
        if not os.access(path, os.W_OK):
            return None
        # If it can be read too, a mapping can change it anywhere. Only a filter hears it being cut short.
        is_plain = flags & os.O_WRONLY and self._is_exact and os.lstat(path).st_nlink == 1
        is_added_to = flags & os.O_APPEND and (is_plain or now.size >= store.SMALL)
        need: _Need = "rewrite" if flags & os.O_TRUNC else "append" if is_added_to else "edit"
        if path in self.journal.remarks["private"] and not authorship.is_the_trials(self.journal, path, now):
            return store.place(self._store, "after", path)
        others = self._others(path, now)
        # An empty file that is not appended to may be a lock, which all must share.
        is_a_log = others and all(each.is_log for each in others)
        is_a_log = is_a_log and (flags & os.O_APPEND or (now.size and need == "rewrite"))
        if is_a_log and self.plan.undoes != "never" and self._is_exact and seccomp.can_swap_files():
            return self._private_file(path, now)
        self._write(need, path, now, others, is_open=is_writable)
        return None

    def _inherit(self, operation: FileOperation) -> None:
        need: _Need = "append" if operation.flags else "edit"
        self._write(need, operation.path, PathState.of(operation.path), [], is_open=True)

    def _resize(self, operation: FileOperation) -> None:
        if (now := PathState.of(operation.path)).kind == "file":
            self._write("edit", operation.path, now, self._others(operation.path, now), is_open=False)

    def _write(self, need: _Need, path: str, now: PathState, others: list[writers.OpenWriter], is_open: bool) -> None:
        if not all(each.is_log or each.is_idle for each in others):
            self.journal.write(OthersWrite(now.number, "during"))
        if self._keep(need, path, now, is_held=bool(others)):
            self.authorship.begin(self._caller, path, PathState.of(path), is_open=is_open)

    def _share(self, operation: FileOperation) -> None:
        if self._keep("touch", operation.path, now := PathState.of(operation.path)) and now.kind == "none":
            self.authorship.begin(0, operation.path, now, is_open=False)
        elif now.kind == "file" and not (entry := self.journal.layers[operation.path][-1]).kept:
            self._note(entry, "lost" if entry.was.kind == "file" else "")

    def _permit(self, operation: FileOperation) -> None:
        if (now := PathState.of(operation.path)).kind in ("file", "folder"):
            self._keep("touch", operation.path, now)

    def _date(self, operation: FileOperation) -> None:
        self._permit(operation)
        if (now := PathState.of(operation.path)).kind == "file":
            self.authorship.begin(self._caller, operation.path, now, is_open=False)

    def _make(self, operation: FileOperation) -> None:
        if (now := PathState.of(operation.path)).kind == "none" and self._keep("touch", operation.path, now):
            made = PathState("link", target=operation.other) if operation.other else PathState("other")
            self.authorship.move("", operation.path, made)

    def _remove(self, operation: FileOperation) -> None:
        if (now := PathState.of(operation.path)).kind != "none":
            self._keep("remove", operation.path, now)
            self.authorship.forget(operation.path, now)

    def _rename(self, operation: FileOperation) -> None:
        old, new = operation.path, operation.other
        if not os.path.lexists(old) or not os.path.isdir(os.path.dirname(new)) or f"{new}/".startswith(f"{old}/"):
            return
        moves = list(_moves(old, new)) + (list(_moves(new, old)) if operation.flags & EXCHANGE else [])
        if not self._ignores(new):
            self._keep("displace" if (now := PathState.of(new)).kind != "none" else "touch", new, now)
        for source, target, now in moves:
            is_kept = self._ignores(source) or self._keep("displace", source, now)
            if not self._ignores(target):
                # What is behind a link that the folder will replace is not in the way.
                self._entry(target, PathState.of(target) if os.path.realpath(new) == new else PathState())
                if is_kept and now.kind != "folder":
                    self.authorship.move(source, target, now)
            if now.kind == "folder":
                self.authorship.forget(source, now)
                self.authorship.forget(target, now)

    def _link(self, operation: FileOperation) -> None:
        old, new = operation.path, operation.other
        now = PathState.of(old, follow=old.startswith("/proc/"))  # as of a file that has no name yet
        if now.kind in ("none", "folder") or os.path.lexists(new) or self._ignores(new):
            return
        if self._keep("touch", new, PathState()) and (self._ignores(old) or self._keep("displace", old, now)):
            self.authorship.move(old, new, now)
            if self._ignores(old):
                self.authorship.begin(self._caller, new, now, is_open=False)

    def _others(self, path: str, now: PathState) -> list[writers.OpenWriter]:
        if now.number in self.journal.others["during"] or now.number in self.journal.others["open"]:
            is_new = True
        else:
            is_new = not authorship.is_the_trials(self.journal, path, now)
        found = self._writers.of(path, now, self.journal.guarded) if is_new else []
        if found and now.number not in self.journal.others["open"]:
            self.journal.write(OthersWrite(now.number, "open", writers.positions(found)))
        return found

    def _private_file(self, path: str, now: PathState) -> str:
        """The lines of two writers of one log could not be told apart."""
        private = store.place(self._store, "after", path)
        store.copy(path if now.size < store.SMALL else os.devnull, private, self._writers.here)
        self.journal.write(Remark("private", path))
        self._damage(path)
        return private

    def _keep(self, need: _Need, path: str, now: PathState, *, is_held: bool = False) -> bool:
        """False if the change is about to fail, or cannot be undone."""
        if need in ("remove", "displace") or now.kind == "none":
            folder = os.path.dirname(path)
            if not os.access(f"{folder}/.", os.W_OK):
                return False
            if folder not in self.journal.layers:  # Hugging Face orders checkpoints by their folders' times
                self._entry(folder, PathState.of(folder))
        is_in_place = need in ("touch", "append") or (need == "edit" and now.size >= store.SMALL)
        entry = self._entry(path, now, is_in_place=is_in_place)
        if entry.was.kind == "folder" and need != "touch":
            store.reserve(self._store, blocks=2)
        if now.kind != "file" or need == "touch":
            return True
        try:
            if entry.was.inode == now.inode and entry.kept in ("", "size"):
                if now.size or need in ("remove", "displace"):  # a lock is empty
                    self._damage(path)
                entry = self._note(entry, self._keep_content(need, path, now, is_held))
                if entry.kept == "link" and (writing := self.journal.writing.get(path)):
                    self._follow_into_store(entry, writing, now)
            if need in ("rewrite", "edit") and now.number in self.journal.linked:
                self._copy_what_is_linked(path, now) if self._is_open(now) else self._part(need, path, now)
        except OSError:
            if self._is_strict:
                raise
            if entry.was.kind == "file":
                self._note(entry, "lost")
        return self.journal.layers[path][-1].kept != "lost"

    def _entry(self, path: str, now: PathState, *, is_in_place: bool = False) -> Earlier:
        if not (layers := self.journal.layers.get(path)):
            was = self.journal.originals.get(now.inode, now)  # the trial may have changed it by another name
            is_known = was.version == now.version or authorship.is_the_trials(self.journal, path, now)
            self.journal.write(Earlier(path, was if is_known else now))
        elif self._is_anothers(layers[-1], now):
            is_mixed = now.number in self.journal.others["during"]
            if is_in_place and (is_mixed or (layers[-1].kept == "copy" and now.number == layers[-1].was.number)):
                self.journal.write(OthersWrite(now.number, "during"))  # a copy for each turn would be too much
            else:
                self.journal.write(Earlier(path, now, layer=len(layers)))
        return self.journal.layers[path][-1]

    def _is_anothers(self, entry: Earlier, now: PathState) -> bool:
        if now.kind in ("none", "folder", "other"):
            return entry.was.kind == "file" and entry.kept in ("", "size")
        if now.version == entry.was.version:
            return False
        has_written_elsewhere = self.journal.machines.get(entry.path, set()) - {self.plan.machine}
        return not has_written_elsewhere and not authorship.is_the_trials(self.journal, entry.path, now)

    def _note(self, entry: Earlier, kept: Kept) -> Earlier:
        if kept != entry.kept:
            self.journal.write(entry := replace(entry, kept=kept))
        return entry

    def _damage(self, path: str) -> None:
        if not self._is_damaged and not caches.Caches(self.journal.remarks["cache"]).hold(path):
            (self._store / DAMAGED).touch()
            self._is_damaged = True

    def _keep_content(self, need: _Need, path: str, now: PathState, is_held: bool) -> Kept:
        side, has_other_names = store.before(self.journal.layers[path][-1].layer), os.lstat(path).st_nlink > 1
        is_leaving = need in ("remove", "displace")
        if need == "append" or not (now.size or is_leaving or has_other_names):
            return "size"
        is_held = bool(self._others(path, now)) if is_leaving else is_held
        # The file itself is kept where it can be, since putting that back needs no room, and is done at a stroke.
        is_replaceable = need == "rewrite" and not is_held and not self._is_open(now)
        is_replaceable &= now.owner is not None and os.geteuid() in (0, now.owner[0])
        if is_leaving or ((is_replaceable or has_other_names) and os.access(os.path.dirname(path), os.W_OK)):
            is_dear = is_held or now.size >= store.SMALL
            if store.stash(self._store, side, path, os.link, may_annex=is_dear):
                return "link"
            is_movable = need in ("remove", "rewrite") and now.size >= store.SMALL  # on a file system without links
            self.journal.flush()
            if is_movable and store.stash(self._store, side, path, os.rename, may_annex=True):
                _replace_by_an_empty_file(path, now)  # for the user's call to act on
                return "copy"
        most = self.plan.most_copied if need == "edit" else float("inf")
        store.copy(path, store.place(self._store, side, path), self._writers.here, most)
        return "copy"

    def _follow_into_store(self, entry: Earlier, writing: Writing, now: PathState) -> None:
        """What the trial still writes through an open descriptor now reaches the kept file."""
        self.journal.write(replace(writing, path=store.kept_file(self._store, entry), number=now.number))

    def _is_open(self, now: PathState) -> bool:
        """Whether the trial writes through a descriptor, so that it cannot be given another file in its place."""
        writing = self.journal.writing.values()
        return self._is_by_descriptor or any(each.opens and each.number == now.number for each in writing)

    def _copy_what_is_linked(self, path: str, now: PathState) -> None:
        entries = [entry for layers in self.journal.layers.values() for entry in layers if entry.was.inode == now.inode]
        for entry in (entry for entry in entries if entry.kept == "link"):
            store.copy(path, store.kept_file(self._store, entry), self._writers.here, self.plan.most_copied)
            self._note(entry, "copy")

    def _part(self, need: _Need, path: str, now: PathState) -> None:
        """The file is a hard link to a kept version, which a write would reach."""
        if (folder := os.path.dirname(path)) not in self.journal.layers:
            self._entry(folder, PathState.of(folder))
        self.authorship.forget(path, now)
        self.journal.flush()
        if need == "rewrite":
            _replace_by_an_empty_file(path, now)
        else:
            store.copy(path, path, self._writers.here, self.plan.most_copied, like=now)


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


def _replace_by_an_empty_file(path: str, was: PathState) -> None:
    empty = f"{path.rpartition('/')[0]}/{store.ANNEX}{os.getpid()}"
    os.close(os.open(empty, os.O_RDONLY | os.O_CREAT, was.mode))
    with contextlib.suppress(OSError):
        if hasattr(os, "listxattr") and os.listxattr(path):  # access lists are among them
            shutil.copystat(path, empty)
    store.set_permissions(empty, was)
    os.replace(empty, path)
