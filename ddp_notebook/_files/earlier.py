"""Puts a file's earlier version in the store, in the cheapest way that survives the change about to be made."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from ddp_notebook._files import authorship, caches, store, writers
from ddp_notebook._files.journal import Earlier, Journal, Kept, OthersWrite, PathState, Remark, Renaming, Writing
from ddp_notebook._files.plan import GuardPlan

# "displace" takes a name from a file that may live on under another.
Need = Literal["touch", "append", "rewrite", "edit", "remove", "displace"]
DAMAGED = "damaged"  # a file that is in a store once the trial has begun to change something that was there


class EarlierVersions:
    """Call its methods while the journal is held."""

    def __init__(
        self, plan: GuardPlan, journal: Journal, others: writers.OpenWriters, own: authorship.Authorship
    ) -> None:
        self._plan, self._store, self._journal = plan, Path(plan.store), journal
        self._writers, self._authorship = others, own
        self.is_by_descriptor = False  # of the change in hand
        self._is_damaged = False

    def others(self, path: str, now: PathState) -> list[writers.OpenWriter]:
        if now.number in self._journal.others["during"] or now.number in self._journal.others["open"]:
            is_new = True
        else:
            is_new = not authorship.is_the_trials(self._journal, path, now)
        found = self._writers.of(path, now, self._journal.guarded) if is_new else []
        if found and now.number not in self._journal.others["open"]:
            self._journal.write(OthersWrite(now.number, "open", writers.positions(found)))
        return found

    def private_file(self, path: str, now: PathState) -> str:
        """The lines of two writers of one log could not be told apart."""
        private = store.place(self._store, "after", path)
        store.copy(path if now.size < store.SMALL else os.devnull, private, self._writers.here)
        self._journal.write(Remark("private", path))
        self._damage(path)
        return private

    def keep(self, need: Need, path: str, now: PathState, *, is_held: bool = False) -> bool:
        """False if the change is about to fail, or cannot be undone."""
        if need in ("remove", "displace") or now.kind == "none":
            folder = os.path.dirname(path)
            if not os.access(f"{folder}/.", os.W_OK):
                return False
            if folder not in self._journal.layers:  # Hugging Face orders checkpoints by their folders' times
                self.entry(folder, PathState.of(folder))
        is_in_place = need in ("touch", "append") or (need == "edit" and now.size >= store.SMALL)
        entry = self.entry(path, now, is_in_place=is_in_place)
        if entry.was.kind == "folder" and need != "touch":
            store.reserve(self._store, blocks=2)
        if now.kind != "file" or need == "touch":
            return True
        try:
            if entry.was.inode == now.inode and entry.kept in ("", "size"):
                if now.size or need in ("remove", "displace"):  # a lock is empty
                    self._damage(path)
                entry = self.note(entry, self._keep_content(need, path, now, is_held))
                if entry.kept == "link" and (writing := self._journal.writing.get(path)):
                    self._follow_into_store(entry, writing, now)
            if need in ("rewrite", "edit") and now.number in self._journal.linked:
                self._copy_what_is_linked(now) if self._is_open(now) else self._part(need, path, now)
        except OSError:
            if self._plan.is_strict:
                raise
            if entry.was.kind == "file":
                self.note(entry, "lost")
        return self._journal.layers[path][-1].kept != "lost"

    def renaming(self, old: str, new: str, now: PathState) -> None:
        """Calls that were let go are made in any order, so an open of the new name may yet reach this file."""
        if now.number in self._journal.linked:
            self._journal.write(Renaming(old, new))
            if (writing := self._journal.writing.get(new)) and writing.began_as == PathState.of(new).version:
                self.spare_what_is_arriving(new)

    def spare_what_is_arriving(self, path: str) -> None:
        if (old := self._journal.renamed_from.get(path)) and (now := PathState.of(old)).number in self._journal.linked:
            self._copy_what_is_linked(now)

    def entry(self, path: str, now: PathState, *, is_in_place: bool = False) -> Earlier:
        if not (layers := self._journal.layers.get(path)):
            was = self._journal.originals.get(now.inode, now)  # the trial may have changed it by another name
            is_known = was.version == now.version or authorship.is_the_trials(self._journal, path, now)
            self._journal.write(Earlier(path, was if is_known else now))
        elif self._is_anothers(layers[-1], now):
            is_mixed = now.number in self._journal.others["during"]
            if is_in_place and (is_mixed or (layers[-1].kept == "copy" and now.number == layers[-1].was.number)):
                self._journal.write(OthersWrite(now.number, "during"))  # a copy for each turn would be too much
            else:
                self._journal.write(Earlier(path, now, layer=len(layers)))
        return self._journal.layers[path][-1]

    def _is_anothers(self, entry: Earlier, now: PathState) -> bool:
        if now.kind in ("none", "folder", "other"):
            return entry.was.kind == "file" and entry.kept in ("", "size")
        if now.version == entry.was.version:
            return False
        has_written_elsewhere = self._journal.machines.get(entry.path, set()) - {self._plan.machine}
        return not has_written_elsewhere and not authorship.is_the_trials(self._journal, entry.path, now)

    def note(self, entry: Earlier, kept: Kept) -> Earlier:
        if kept != entry.kept:
            self._journal.write(entry := replace(entry, kept=kept))
        return entry

    def _damage(self, path: str) -> None:
        if not self._is_damaged and not caches.Caches(self._journal.remarks["cache"]).hold(path):
            (self._store / DAMAGED).touch()
            self._is_damaged = True

    def _keep_content(self, need: Need, path: str, now: PathState, is_held: bool) -> Kept:
        side, has_other_names = store.before(self._journal.layers[path][-1].layer), os.lstat(path).st_nlink > 1
        is_leaving = need in ("remove", "displace")
        if need == "append" or not (now.size or is_leaving or has_other_names):
            return "size"
        is_held = bool(self.others(path, now)) if is_leaving else is_held
        # The file itself is kept where it can be, since putting that back needs no room, and is done at a stroke.
        is_replaceable = need == "rewrite" and not is_held and not self._is_open(now)
        is_replaceable &= now.owner is not None and os.geteuid() in (0, now.owner[0])
        if is_leaving or ((is_replaceable or has_other_names) and os.access(os.path.dirname(path), os.W_OK)):
            is_dear = is_held or now.size >= store.SMALL
            if store.stash(self._store, side, path, os.link, may_annex=is_dear):
                return "link"
            is_movable = need in ("remove", "rewrite") and now.size >= store.SMALL  # on a file system without links
            self._journal.flush()
            if is_movable and store.stash(self._store, side, path, os.rename, may_annex=True):
                _replace_by_an_empty_file(path, now)  # for the user's call to act on
                return "copy"
        most = self._plan.most_copied if need == "edit" else float("inf")
        store.copy(path, store.place(self._store, side, path), self._writers.here, most)
        return "copy"

    def _follow_into_store(self, entry: Earlier, writing: Writing, now: PathState) -> None:
        """What the trial still writes through an open descriptor now reaches the kept file."""
        self._journal.write(replace(writing, path=store.kept_file(self._store, entry), number=now.number))

    def _is_open(self, now: PathState) -> bool:
        """Whether the trial writes through a descriptor, so that it cannot be given another file in its place."""
        writing = self._journal.writing.values()
        return self.is_by_descriptor or any(each.opens and each.number == now.number for each in writing)

    def _copy_what_is_linked(self, now: PathState) -> None:
        entries = [
            entry for layers in self._journal.layers.values() for entry in layers if entry.was.inode == now.inode
        ]
        for entry in (entry for entry in entries if entry.kept == "link"):
            kept = store.kept_file(self._store, entry)
            store.copy(kept, kept, self._writers.here, self._plan.most_copied)
            self.note(entry, "copy")

    def _part(self, need: Need, path: str, now: PathState) -> None:
        """The file is a hard link to a kept version, which a write would reach."""
        if (folder := os.path.dirname(path)) not in self._journal.layers:
            self.entry(folder, PathState.of(folder))
        self._authorship.forget(path, now)
        self._journal.flush()
        if need == "rewrite":
            _replace_by_an_empty_file(path, now)
        else:
            store.copy(path, path, self._writers.here, self._plan.most_copied, like=now)


def _replace_by_an_empty_file(path: str, was: PathState) -> None:
    empty = f"{path.rpartition('/')[0]}/{store.ANNEX}{os.getpid()}"
    os.close(os.open(empty, os.O_RDONLY | os.O_CREAT, was.mode))
    with contextlib.suppress(OSError):
        if hasattr(os, "listxattr") and os.listxattr(path):  # access lists are among them
            shutil.copystat(path, empty)
    store.set_permissions(empty, was)
    os.replace(empty, path)
