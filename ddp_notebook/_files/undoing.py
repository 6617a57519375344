"""Takes back what a trial has changed. It needs no free room, and can be started again at any point."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable, Collection
from pathlib import Path

from msgspec.structs import replace

from ddp_notebook._files import settling, store
from ddp_notebook._files.descriptors import OpenHere
from ddp_notebook._files.journal import Earlier, PathState
from ddp_notebook._files.settling import PathChange, Settled

_BEING_POURED = 0o400  # the mode of a kept copy while its content goes back, which is a mark that takes no room
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_DATABASE = re.compile(r"-(journal|wal|shm)$")


class Undo:
    """The trial's own versions go to `after`. Where there is no room they are dropped, unless they are `precious`."""

    def __init__(self, folder: Path, settled: Settled, *, is_precious: bool, is_resumed: bool) -> None:
        self._store, self._settled, self._is_precious = folder, settled, is_precious
        entries = [entry for change in settled.changes for entry in change.layers]
        self._linked = {entry.was.number for entry in entries if entry.kept == "link"}
        self._here, self._has_after = OpenHere(), settled.has_after
        self._is_resumed = is_resumed
        self._left: set[str] = set()
        self._restored = self._linked & settled.held  # inodes
        self._made: set[str] = set()  # folders
        self._found: dict[str, PathState] = {}
        self.has_put_back = False

    def run(self, only: Collection[str] | None = None) -> Settled:
        """With `only`, other files are taken to be dealt with."""
        changes = [each for each in self._settled.changes if only is None or each.path in only]
        folders = [each for each in changes if "folder" in (each.layers[0].was.kind, each.after.kind)]
        finals = [(each.path, final) for each in folders if (final := self._unlock(each))]
        unfinished = changes
        while unfinished:
            self._found = settling.states(change.path for change in (*unfinished, *folders))
            self._made.clear()
            due = {each.path: entry for each in (*unfinished, *folders) if (entry := self._due(each))}
            databases = {_DATABASE.sub("", path) for path in self._left}  # whose files go back together, or not at all
            self._left.update(path for path in due if _DATABASE.sub("", path) in databases)
            ordered = [due[path] for path in sorted(due, key=lambda path: path.split("/"))]
            self._take(self._clear, ordered[::-1])
            self._take(self._restore, ordered)
            unfinished = [
                each for each in unfinished if each.path not in self._left and due.get(each.path, each.layers[0]).layer
            ]
        for path, final in reversed(finals):
            if path not in self._left:
                store.set_time_and_permissions(path, final)
        store.remove_empty_annexes(self._store)
        untried = set(self._settled.left).difference(each.path for each in changes)
        left = tuple(sorted({*self._left, *untried, *self._settled.unheard}))
        return replace(self._settled, undone=True, left=left, has_after=self._has_after)

    def _unlock(self, change: PathChange) -> PathState | None:
        """Makes a folder writable that the trial has made otherwise. Returns the time and mode that it is to have."""
        was, after, now = change.layers[0].was, change.after, settling.states([change.path])[change.path]
        if now.kind == "folder" and now.mode != was.mode and now.mode & stat.S_IRWXU != stat.S_IRWXU:
            with contextlib.suppress(OSError):
                os.chmod(change.path, now.mode | stat.S_IRWXU)
        if was.kind != "folder":
            return None
        if now.kind != "folder" or now in (was, after) or self._is_resumed:
            return was
        return replace(was, modified=now.modified) if (now.mode, now.owner) == (after.mode, after.owner) else None

    def _take(self, step: Callable[[Earlier], None], entries: list[Earlier]) -> None:
        for entry in entries:
            try:
                try:
                    if entry.path not in self._left:
                        step(entry)
                except OSError as error:
                    if error.errno not in _NO_ROOM or self._is_precious:
                        raise
                    store.remove(self._store, "after")
                    self._has_after = False
                    step(entry)
            except OSError:
                self._left.add(entry.path)

    def _due(self, change: PathChange) -> Earlier | None:
        """The topmost layer that is not back yet, if it can be put back."""
        now, anothers = self._found[change.path], set[str]()
        if change.path in self._left:
            return None
        for entry in reversed(change.layers):
            if settling.is_as_it_was(self._store, entry, now):
                if entry.kept in ("copy", "link"):
                    self._drop_kept(entry)
                if not entry.layer:
                    return None
            elif not entry.layer or self._is_to_come(entry, now):
                break
            anothers.add(entry.was.version)
        is_anothers = now.kind != "none" and now.version in anothers
        if not is_anothers and self._can_return(entry, now) and self._is_own(change, entry, now):
            return entry
        self._left.add(change.path)
        return None

    def _is_to_come(self, entry: Earlier, now: PathState) -> bool:
        if entry.kept in ("copy", "link"):
            return os.path.exists(store.kept_file(self._store, entry))
        return entry.was.kind != "file" or (now.number == entry.was.number and now.size >= entry.was.size)

    def _is_own(self, change: PathChange, entry: Earlier, now: PathState) -> bool:
        if now.kind in ("none", "folder"):
            kinds = {entry.was.kind, change.after.kind}
            return now.kind == "none" or "folder" in kinds or kinds == {"none"}
        if self._is_known(now, entry.was):
            return True
        if now.number in self._linked and now.number in self._settled.held and now.number != entry.was.number:
            return True  # another's log, which the trial has moved here
        if now.number != entry.was.number or now.number in self._settled.shared:
            return False
        # An undo was cut off here.
        if entry.kept == "copy":
            return PathState.of(store.kept_file(self._store, entry)).mode == _BEING_POURED
        return self._is_resumed and entry.kept == "size" and now.size == entry.was.size

    def _is_known(self, now: PathState, was: PathState) -> bool:
        return now.version == was.version or now.version in self._settled.own

    def _can_return(self, entry: Earlier, now: PathState) -> bool:
        was = entry.was
        if was.kind != "file":
            return True
        if entry.kept not in ("copy", "link"):
            return entry.kept != "lost" and now.number == was.number and now.size >= was.size
        kept = PathState.of(store.kept_file(self._store, entry))
        if kept.kind != "file" or entry.kept == "copy" or was.number in self._settled.held:
            return kept.kind == "file"
        # A link changes with the file's other names.
        is_cut_back = self._is_resumed and kept.size == was.size
        return is_cut_back or (self._is_known(kept, was) and kept.size >= was.size)

    def _clear(self, entry: Earlier) -> None:
        """Takes the trial's own version out of the way, unless the earlier one can replace it at a stroke."""
        path, now = entry.path, self._found[entry.path]
        if now.kind == "folder":
            if entry.was.kind != "folder" and not os.listdir(path):  # else it holds a cache, or others' files
                os.rmdir(path)
        elif now.kind != "none" and entry.was.kind != "file":
            self._require_unchanged(path)
            self._save_own(path, now, os.rename)
            Path(path).unlink(missing_ok=True)

    def _restore(self, entry: Earlier) -> None:
        path, was = entry.path, entry.was
        self.has_put_back |= was.kind != "folder" and self._found[path].kind != "folder"
        if was.kind in ("none", "other"):
            return
        if (folder := path if was.kind == "folder" else os.path.dirname(path)) not in self._made:
            if not settling.is_no_link(folder):
                raise NotADirectoryError(path)
            os.makedirs(folder, exist_ok=True)
            self._made.add(folder)
        if was.kind == "link":
            os.symlink(was.target, path)
        elif was.kind == "file":
            self._require_unchanged(path)
            self._restored.add(was.number)
            self._restore_file(entry, PathState.of(path))

    def _restore_file(self, entry: Earlier, now: PathState) -> None:
        path, was, kept = entry.path, entry.was, store.kept_file(self._store, entry)
        if entry.kept in ("", "size"):
            self._cut_back(path, entry)
            return
        if now.number == was.number and entry.kept == "copy":
            self._pour_back(kept, entry)
            return
        if entry.kept == "copy" or self._is_known(PathState.of(kept), was):
            self._cut_back(kept, entry)
        elif was.number not in self._settled.held:
            store.set_time_and_permissions(kept, was)
        self._save_own(path, now, os.link)
        try:
            os.rename(kept, path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self._copy_back(kept, entry)
        self._drop_kept(entry)  # a rename between two names of one file does nothing
        if was.number in self._settled.shared and entry.kept == "link":
            self._left.add(path)

    def _copy_back(self, kept: str, entry: Earlier) -> None:
        try:
            store.copy(kept, entry.path, self._here, like=entry.was)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            Path(entry.path).unlink(missing_ok=True)
            store.copy(kept, entry.path, self._here, like=entry.was)

    def _cut_back(self, file: str, entry: Earlier) -> None:
        if (size := os.path.getsize(file)) > entry.was.size:
            tail = Path(self._own_file(entry.path) + ".appended")
            with contextlib.suppress(OSError):  # with no room for it, the user's own version still matters more
                tail.parent.mkdir(parents=True, exist_ok=True)
                with self._here.opened(file, os.O_RDONLY) as whole, open(_unused(str(tail)), "wb") as copy:
                    store.pour(whole, copy.fileno(), size, entry.was.size)
            with contextlib.suppress(OSError):
                os.chmod(file, entry.was.mode)
            os.truncate(file, entry.was.size)
        store.set_time_and_permissions(file, entry.was)

    def _pour_back(self, kept: str, entry: Earlier) -> None:
        """The file stays the same one, for its other names and for those who have it open."""
        if PathState.of(kept).mode != _BEING_POURED:
            self._copy_own(entry.path)
            os.chmod(kept, _BEING_POURED)
        with contextlib.suppress(OSError):
            os.chmod(entry.path, entry.was.mode | stat.S_IWUSR)
        with open(kept, "rb") as source, self._here.opened(entry.path, os.O_WRONLY) as target:
            store.pour(source.fileno(), target, entry.was.size)
            os.fsync(target)
        store.set_time_and_permissions(entry.path, entry.was)
        self._drop_kept(entry)

    def _save_own(self, path: str, now: PathState, move: Callable[[str, str], None]) -> None:
        if now.kind != "file" or (now.number in self._linked and os.lstat(path).st_nlink > 1):
            return
        if PathState.of(own := self._own_file(path)).inode == now.inode:
            return
        if os.path.lexists(own):  # a private file, or a later layer's
            with contextlib.suppress(OSError):
                os.rename(own, _unused(own))
        if store.stash(self._store, "after", path, move, may_annex=now.size >= store.SMALL) or self._copy_own(path):
            return
        if self._is_precious:
            os.rename(path, beside := _unused(f"{path}.trial"))
            self._left.add(beside)

    def _copy_own(self, path: str) -> bool:
        try:
            store.copy(path, _unused(self._own_file(path)), self._here)
        except OSError:
            self._has_after &= self._is_precious
            return False
        return True

    def _own_file(self, path: str) -> str:
        return store.place(self._store, "after", path)

    def _drop_kept(self, entry: Earlier) -> None:
        in_store = store.place(self._store, store.before(entry.layer), entry.path)
        for file in {store.kept_file(self._store, entry), in_store}:
            with contextlib.suppress(OSError):
                os.unlink(file)

    def _require_unchanged(self, path: str) -> None:
        """A job may have written it while other files were being put back."""
        found, now = self._found[path], PathState.of(path)
        is_by_us = now.number == found.number and now.number in self._restored  # through another of its names
        if now.kind != "none" and now.version != found.version and not is_by_us:
            raise FileExistsError(path)


def _unused(path: str) -> str:
    while os.path.lexists(path):
        path += "~"
    return path
