"""Puts a file's earlier version in the store, in the cheapest way that survives the change about to be made."""

import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from typing import Literal

from ddp_notebook._files import store
from ddp_notebook._files.caches import Caches
from ddp_notebook._files.journal import Entry, Journal, Kept, State

# "touch" creates a path or changes its mode or times. "displace" takes a name from a file that may live on under
# another. "arrive" brings a path along with its folder.
# "share" hands a file to a library that others may be writing it with, so that no copy would be true.
Change = Literal["touch", "append", "rewrite", "edit", "remove", "displace", "arrive", "share"]
MOST_COPIED = 2 * 2**30  # bytes, of a file that is opened to be edited in place


class Keeper:
    def __init__(self, folder: Path, scratch: str, *, is_strict: bool) -> None:
        """`is_strict` refuses a change that could not be undone."""
        self._store, self._is_strict = folder, is_strict
        self._journal, self._scratch = Journal(folder), scratch

    @functools.cached_property
    def _caches(self) -> Caches:
        return Caches(str(self._store.parent), self._scratch)

    def before(self, change: Change, path: str) -> None:
        """`path` is absolute, with its folders' links resolved."""
        if self._caches.hold(path) or f"/{store.ANNEX}" in path:
            return
        try:
            with self._journal.held():
                self._keep(change, path)
        except OSError as error:
            if self._is_strict:
                raise OSError(
                    f"The trial did not change {path}, since it could not be put back: {error.strerror}. If you only "
                    'read it, open it for reading. To let the change happen, pass files="keep" (--files keep).'
                ) from None

    def _keep(self, change: Change, path: str) -> None:
        now, folder = State.of(path), os.path.dirname(path)
        if change == "arrive":
            self._entry(path)
            return
        is_writing = change in ("append", "rewrite", "edit")
        if now.kind == "other" or (now.kind == "folder" and is_writing) or not os.path.isdir(folder):
            return
        if now.kind != "none" and not os.access(path if is_writing or change == "touch" else folder, os.W_OK):
            return  # the change is about to fail
        if now.kind == "none" and change in ("remove", "displace"):
            return
        self._entry(folder)  # Hugging Face orders checkpoints by their folders' times
        entry = self._entry(path)
        if now.kind != "file" or change == "touch":
            return
        try:
            if entry.was.kind == "file" and entry.kept in ("", "size"):
                self._note(entry, self._keep_content(change, path, now))
            if change in ("rewrite", "edit") and now.inode in self._journal.linked:
                self._part(change, path, now)
        except OSError:
            if entry.was.kind == "file" and not self._is_strict:
                self._note(entry, "lost")
            raise

    def _entry(self, path: str) -> Entry:
        if path not in self._journal.entries:
            above = (self._journal.entries.get(str(folder)) for folder in Path(path).parents)
            is_new = any(entry and entry.was.kind != "folder" for entry in above)  # whatever wrote it
            now = State() if is_new else State.of(path)
            self._journal.write(Entry(path, self._journal.originals.get(now.inode, now)))  # by another of its names
        return self._journal.entries[path]

    def _note(self, entry: Entry, kept: Kept) -> None:
        if kept != entry.kept:
            self._journal.write(dataclasses.replace(entry, kept=kept))

    def _keep_content(self, change: Change, path: str, now: State) -> Kept:
        is_large, status = now.size >= store.SMALL, os.lstat(path)
        if change == "share":
            return "lost"
        if change == "append" and (is_large or status.st_nlink > 1):
            return "size"
        # A small file is rewritten in place, so that the kernel's open handle to a log still leads to it.
        is_replaceable = change == "rewrite" and is_large and status.st_uid == os.geteuid()
        if change in ("remove", "displace") or is_replaceable or status.st_nlink > 1:
            if store.stash(self._store, "before", path, os.link):
                return "link"
            if change in ("remove", "rewrite") and is_large and store.stash(self._store, "before", path, os.rename):
                _make_empty(path, now.mode)  # for the user's call to act on
                return "copy"
        most = MOST_COPIED if change == "edit" else float("inf")
        store.copy(path, store.place(self._store, "before", path), most)
        return "copy"

    def _part(self, change: Change, path: str, now: State) -> None:
        """The file is a hard link to a kept version, which a write would reach."""
        if change == "rewrite":
            os.unlink(path)
            _make_empty(path, now.mode)
        else:
            store.copy(path, Path(path), MOST_COPIED)
            os.utime(path, ns=(now.modified, now.modified))
            os.chmod(path, now.mode)


def _make_empty(path: str, mode: int) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, mode))
    with contextlib.suppress(OSError):  # not every file system has modes
        os.chmod(path, mode)
