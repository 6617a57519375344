"""Lists what a trial changed, and takes it back. It runs outside the ranks, once they are gone."""

import contextlib
import dataclasses
import filecmp
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ddp_notebook import _json
from ddp_notebook._errors import WrongCall
from ddp_notebook._files import store
from ddp_notebook._files.caches import Caches
from ddp_notebook._files.changes import Files
from ddp_notebook._files.journal import Entry, Journal, State

SETTLED = "settled.json"
_VERSION = 1


@dataclass(frozen=True)
class _Change:
    entry: Entry
    after: State
    kept: State  # of the earlier version in the store


@dataclass(frozen=True)
class Settled:
    version: int
    files: Files
    changes: tuple[_Change, ...]


def settle(folder: Path) -> Files:
    """Fixes what the trial left, so that later changes by others can be told from its own."""
    journal = Journal(folder)
    with journal.held():
        if (folder / SETTLED).exists():  # by another node that shares the store
            return read(folder).files
        entries = {entry.path: entry for entry in _unheard(folder, journal)} | journal.entries
        every = [_Change(e, _state(path), State.of(_earlier(folder, path))) for path, e in sorted(entries.items())]
        changes = tuple(change for change in every if _differs(folder, change))
        return _write(folder, Settled(_VERSION, _listed(folder, changes), changes))


def undo(folder: Path) -> Files:
    if not (folder / SETTLED).exists():
        raise WrongCall(f"The files that were kept in {folder} are gone, so nothing was put back.")
    with Journal(folder).held():
        settled = read(folder)
        if settled.files.undone and not settled.files.left:
            return settled.files
        left = _Undo(folder, settled.changes).run()
        store.remove_annexes(folder, if_empty=True)
        files = dataclasses.replace(settled.files, undone=True, left=left)
        return _write(folder, dataclasses.replace(settled, files=files))


def read(folder: Path) -> Settled:
    return _json.decode(Settled, json.loads((folder / SETTLED).read_bytes()))


def _write(folder: Path, settled: Settled) -> Files:
    with contextlib.suppress(OSError):  # on a full disk the store stays unsettled, and so is never pruned
        (partial := folder / f"{SETTLED}.partial").write_text(json.dumps(_json.encode(settled)))
        partial.replace(folder / SETTLED)
    return settled.files


def _unheard(folder: Path, journal: Journal) -> Iterator[Entry]:
    """All that is in a folder of the trial's making is new, whatever wrote it."""
    made = {path for path, entry in journal.entries.items() if entry.was.kind != "folder"}
    tops = [path for path in made if os.path.dirname(path) not in made and _state(path).kind == "folder"]
    caches = Caches(str(folder.parent)) if tops else None
    for top in tops:
        for parent, folders, files in os.walk(top):
            folders[:] = [name for name in folders if not (caches and caches.hold(os.path.join(parent, name)))]
            yield from (Entry(os.path.join(parent, name), State()) for name in (*folders, *files))


def _state(path: str) -> State:
    """Where a link has taken a folder's place, what was in that folder is gone, whatever the link leads to."""
    return State() if _is_behind_a_link(path) else State.of(path)


def _is_behind_a_link(path: str) -> bool:
    folder = os.path.dirname(path)
    return os.path.realpath(folder) != folder


def _earlier(folder: Path, path: str) -> Path:
    return store.place(folder, "before", path).resolve()


def _differs(folder: Path, change: _Change) -> bool:
    entry = change.entry
    if entry.was != change.after:
        return "other" not in (entry.was.kind, change.after.kind)
    # Some file systems count time in whole seconds.
    return entry.kept == "copy" and not filecmp.cmp(entry.path, _earlier(folder, entry.path), shallow=False)


def _listed(folder: Path, changes: tuple[_Change, ...]) -> Files:
    """A folder is named only when nothing in it is."""
    parents = {os.path.dirname(change.entry.path) for change in changes}
    lists: tuple[list[str], ...] = [], [], []
    for change in changes:
        path, was, after = change.entry.path, change.entry.was, change.after
        is_folder = {was.kind, after.kind} <= {"folder", "none"}
        if not is_folder or (was.kind != after.kind and path not in parents):
            lists[0 if was.kind == "none" else 2 if after.kind == "none" else 1].append(path)
    made, changed, removed = map(tuple, lists)
    return Files(made, changed, removed, folder=str(folder))


class _Undo:
    """Every step can be taken again, so an undo that was cut short can be finished."""

    def __init__(self, folder: Path, changes: tuple[_Change, ...]) -> None:
        self._store, self._changes = folder, changes
        self._found = {change.entry.path: _state(change.entry.path) for change in changes}
        self._kept = {change.kept.inode for change in changes if change.entry.kept == "link"}
        self._left: dict[str, None] = {}

    def run(self) -> tuple[str, ...]:
        due = [change for change in self._changes if self._is_due(change)]
        for step, order in ((self._clear, due[::-1]), (self._restore, due), (self._date, due[::-1])):
            for change in order:
                try:
                    if change.entry.path not in self._left:
                        step(change)
                except OSError:
                    self._left[change.entry.path] = None
        return tuple(sorted(self._left))

    def _is_due(self, change: _Change) -> bool:
        entry, now = change.entry, self._found[change.entry.path]
        is_kept = entry.kept in ("copy", "link")
        is_back = dataclasses.replace(now, inode=entry.was.inode) == entry.was
        if is_back and not (is_kept and now == change.after and _earlier(self._store, entry.path).exists()):
            return now.kind == "folder"  # its time is about to change
        is_a_folder_too = now.kind == "folder" and "folder" in (entry.was.kind, change.after.kind)
        is_the_trials = now == change.after or now.kind == "none" or is_a_folder_too
        if entry.was.kind != "file":
            can_return = True
        elif is_kept:  # a link changes with the file's other names
            can_return = change.kept.kind == "file" and State.of(_earlier(self._store, entry.path)) == change.kept
        else:
            can_return = entry.kept != "lost" and now.inode == entry.was.inode and now.size >= entry.was.size
        if not (is_the_trials and can_return):
            self._left[entry.path] = None
        return entry.path not in self._left

    def _clear(self, change: _Change) -> None:
        """Takes the trial's own version out of the way."""
        entry = change.entry
        path, now = entry.path, self._found[entry.path]
        own = store.place(self._store, "after", path)
        has_stayed = entry.was.kind == "file" and entry.kept in ("", "size")
        if now.kind == "folder" and entry.was.kind != "folder":
            if not os.listdir(path):  # else it holds a cache, or what others have put there since
                os.rmdir(path)
        elif now.kind == "link" or (now.kind == "file" and now.inode in self._kept and not has_stayed):
            os.unlink(path)
        elif now.kind != "file" or (entry.was.kind == "file" and not entry.kept):
            return
        elif entry.kept == "size":
            own.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "rb") as whole, open(f"{own}.appended", "wb") as tail:
                whole.seek(entry.was.size)
                shutil.copyfileobj(whole, tail)
        elif self._is_in_place(entry) or not store.stash(self._store, "after", path, os.rename):
            with contextlib.suppress(OSError):  # with no room for it, the user's own version still matters more
                store.copy(path, own)
            if not self._is_in_place(entry):
                os.unlink(path)

    def _is_in_place(self, entry: Entry) -> bool:
        """The file stays the same one, for its other names and for those who have it open."""
        return entry.kept == "copy" and self._found[entry.path].inode == entry.was.inode

    def _restore(self, change: _Change) -> None:
        entry = change.entry
        path, was, earlier = entry.path, entry.was, _earlier(self._store, entry.path)
        if was.kind == "none":
            return
        if _is_behind_a_link(path):
            raise NotADirectoryError(path)
        os.makedirs(path if was.kind == "folder" else os.path.dirname(path), exist_ok=True)
        if was.kind == "link":
            os.symlink(was.target, path)
        elif was.kind == "file":
            if self._is_in_place(entry) and os.path.exists(path):
                shutil.copyfile(earlier, path)
                earlier.unlink()
            elif entry.kept in ("copy", "link"):
                if os.path.lexists(path):
                    raise FileExistsError(path)
                shutil.move(earlier, path)
            if os.path.getsize(path) > was.size:
                os.truncate(path, was.size)
            _set_mode_and_time(path, was)

    def _date(self, change: _Change) -> None:
        entry, found = change.entry, self._found[change.entry.path]
        if entry.was.kind == "folder" and (found.kind != "folder" or found in (entry.was, change.after)):
            _set_mode_and_time(entry.path, entry.was)


def _set_mode_and_time(path: str, was: State) -> None:
    with contextlib.suppress(OSError):  # only the owner may
        os.utime(path, ns=(os.stat(path).st_atime_ns, was.modified))
        os.chmod(path, was.mode)
