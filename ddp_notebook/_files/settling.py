"""Fixes what a trial has left, once its ranks are gone, so that later changes by others can be told from its own."""

import contextlib
import filecmp
import functools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from ddp_notebook._errors import WrongCall
from ddp_notebook._files import authorship, journal, listings, store, writers
from ddp_notebook._files.caches import Caches
from ddp_notebook._files.changes import Files
from ddp_notebook._files.journal import Earlier, Journal, PathState, Remark, Undoes

SETTLED = "settled.json"
_SECONDS_UNSEEN = 10  # for which a trial may have gone on writing after its listener's last sign of life
_EAGERNESS: tuple[Undoes, ...] = ("never", "on damage", "always")


class PathChange(msgspec.Struct, frozen=True):
    layers: tuple[Earlier, ...]
    after: PathState

    @property
    def path(self) -> str:
        return self.layers[0].path


class Settled(msgspec.Struct, frozen=True):
    version: int
    changes: tuple[PathChange, ...]
    own: frozenset[str]  # the versions that the trial wrote, and nobody else
    made: tuple[str, ...]
    changed: tuple[str, ...]
    removed: tuple[str, ...]
    undoes: Undoes = "never"
    is_sure: bool = False  # that no version in `own` is another's
    held: frozenset[int] = frozenset()  # inodes that another process had open when they were kept
    shared: frozenset[int] = frozenset()  # inodes that both the trial and another process wrote
    unheard: tuple[str, ...] = ()  # paths that have changed in ways that no guard heard
    refused: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # why not all of the trial's changes may be known
    undone: bool = False
    left: tuple[str, ...] = ()
    has_after: bool = True

    def files(self, folder: Path) -> Files:
        lists = self.made, self.changed, self.removed
        return Files(*lists, self.undone, self.left, str(folder), self.has_after, self.doubts) or Files(
            doubts=self.doubts
        )


def settle(folder: Path, *, is_late: bool = False) -> Settled:
    """If it `is_late`, the trial was cut off at some earlier time."""
    record = Journal(folder)
    last_seen = os.stat(record.file).st_mtime if is_late else float("inf")
    with record:
        if (folder / SETTLED).exists():  # by another node that shares the store
            return read(folder)
        settled = _settled(folder, record, last_seen + _SECONDS_UNSEEN, is_late)
        write(folder, settled)
    with contextlib.suppress(OSError), record:
        record.write(Remark("closed"))
    return settled


def read(folder: Path) -> Settled:
    saved = json.loads((folder / SETTLED).read_bytes())
    if saved["version"] > journal.VERSION:
        raise WrongCall(f"The files in {folder} were kept by a newer ddp_notebook. Upgrade it to put them back.")
    return msgspec.convert(_from_version_1(saved) if saved["version"] == 1 else saved, Settled)


def write(folder: Path, settled: Settled) -> bool:
    """False on a full disk. The journal then says as much."""
    partial = folder / f"{SETTLED}.partial"
    try:
        with open(partial, "wb") as file:
            file.write(journal.encode(settled))
        partial.replace(folder / SETTLED)
    except OSError:
        partial.unlink(missing_ok=True)
        return False
    return True


def states(paths: Iterable[str]) -> dict[str, PathState]:
    """Where a link has taken a folder's place, what was in that folder is gone, whatever the link leads to."""
    is_real = functools.cache(is_no_link)
    return {path: PathState.of(path) if is_real(os.path.dirname(path)) else PathState() for path in paths}


def is_no_link(folder: str) -> bool:
    return os.path.realpath(folder) == folder


def is_as_it_was(folder: Path, entry: Earlier, now: PathState) -> bool:
    was = entry.was
    if msgspec.structs.replace(now, inode=was.inode, owner=was.owner and now.owner) != was:
        return False
    # Some file systems count time in whole seconds.
    return entry.kept not in ("copy", "link") or _has_the_kept_content(folder, entry, now, if_gone=True)


def _has_the_kept_content(folder: Path, entry: Earlier, now: PathState, *, if_gone: bool) -> bool:
    kept = PathState.of(file := store.kept_file(folder, entry))
    if kept.kind != "file":
        return if_gone
    if kept.inode == now.inode or now.inode in writers.OpenWriters().here:
        return now.version == entry.was.version
    filecmp.clear_cache()
    return filecmp.cmp(entry.path, file, shallow=False)


def _settled(folder: Path, record: Journal, last_seen: float, is_late: bool) -> Settled:
    caches = Caches(record.remarks["cache"] or None)
    every = [PathChange(tuple(record.layers[path]), now) for path, now in states(sorted(record.layers)).items()]
    own, shared = _authors(folder, record, every, last_seen)
    every = [change for change in every if not _may_stay(folder, change, caches, own)]
    differing = {
        each.path: each for each in every if each.layers[1:] or not is_as_it_was(folder, each.layers[0], each.after)
    }
    made, changed, removed = _listed(list(differing.values()))
    changed = tuple(sorted({*changed, *record.remarks["private"]}.difference(removed)))
    is_listed, doubts = (folder / listings.FILE).exists(), list(record.remarks["unheard"])
    if (unheard := listings.changed_since(folder) if is_listed else []) is None:
        doubts.append(f"this system lets not every writer be heard, and the folder has over {listings.MOST:,} files")
    undoes = _EAGERNESS[max((_EAGERNESS.index(began.undoes) for began in record.began), default=0)]
    # Another trial may have removed what this one made, and will put it back.
    overlaps = undoes == "always" and any(
        each.parent != folder for each in folder.parent.glob(f"*/{journal.UNFINISHED}")
    )
    needed = [
        each
        for each in every
        if each.path in differing
        or each.layers[-1].kept in ("link", "copy")
        or (overlaps and each.after.kind == "none")
    ]
    return Settled(
        journal.VERSION,
        tuple(needed),
        own,
        made,
        changed,
        removed,
        undoes,
        is_sure=not is_late,
        held=frozenset(record.others["open"]),
        shared=shared,
        unheard=tuple(path for path in unheard or () if path not in record.layers and not caches.hold(path)),
        refused=tuple(record.remarks["refused"]),
        doubts=tuple(doubts),
    )


def _authors(
    folder: Path, record: Journal, changes: list[PathChange], last_seen: float
) -> tuple[frozenset[str], frozenset[int]]:
    """The trial's own versions, and the inodes that it shared with another writer."""
    own, shared, others = dict(record.own), set(record.others["during"]), writers.OpenWriters()
    for path, now in _files_to_judge(folder, changes):
        # Version 1 did not say who had written what.
        if (not record.began or authorship.is_the_trials(record, path, now)) and now.modified < last_seen * 1e9:
            own[now.version] = now.number
        at_first = record.others["open"].get(now.number)
        is_written = now.kind == "file" and (now.number in record.written or (now.version in own and at_first is None))
        if is_written and writers.positions(others.of(path, now, record.guarded)) != (at_first or ""):
            shared.add(now.number)
    return frozenset(version for version, number in own.items() if number not in shared), frozenset(shared)


def _files_to_judge(folder: Path, changes: list[PathChange]) -> Iterator[tuple[str, PathState]]:
    for change in changes:
        if change.after.kind != "none" and change.after.version != change.layers[0].was.version:
            yield change.path, change.after
        for entry in change.layers:
            if entry.kept == "link" and (kept := PathState.of(file := store.kept_file(folder, entry))) != entry.was:
                yield file, kept


def _may_stay(folder: Path, change: PathChange, caches: Caches, own: frozenset[str]) -> bool:
    first, after = change.layers[0], change.after
    is_empty = not any(
        each.size or each.kind not in ("file", "none") for each in (*(e.was for e in change.layers), after)
    )
    if is_empty and after.kind == "file" and after.version not in own and after.mode == (first.was.mode or after.mode):
        return True  # a lock, which others use too
    if not caches.hold(change.path):
        return False
    if is_empty or first.was.kind == "none" or first.was.kind == after.kind == "folder":
        return True
    is_the_same = first.kept in ("link", "copy") and (after.kind, after.size) == ("file", first.was.size)
    if is_the_same := is_the_same and _has_the_kept_content(folder, first, after, if_gone=False):
        os.unlink(store.kept_file(folder, first))
    return is_the_same


def _listed(changes: list[PathChange]) -> tuple[tuple[str, ...], ...]:
    """A folder is named only when nothing in it is."""
    parents = {os.path.dirname(change.path) for change in changes}
    lists: tuple[list[str], ...] = [], [], []
    for change in changes:
        path, after = change.path, change.after
        was = next((entry.was for entry in change.layers if entry.was.kind != "none"), PathState())
        if was.kind == after.kind == "folder":
            is_named = (was.mode, was.owner) != (after.mode, after.owner)
        elif {was.kind, after.kind} == {"folder", "none"}:
            is_named = path not in parents and not (
                after.kind == "folder" and next(os.walk(path), (0,))[1:] != ([], [])
            )
        else:
            is_named = was.kind != "other"
        if is_named:
            lists[0 if was.kind == "none" else 2 if after.kind == "none" else 1].append(path)
    return tuple(map(tuple, lists))


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It took all that it found at the trial's end for the trial's."""
    found = (msgspec.convert(change[side], PathState) for change in saved["changes"] for side in ("after", "kept"))
    return {
        **saved["files"],
        "version": 1,
        "changes": [
            {"layers": [{"is": "earlier", **each["entry"]}], "after": each["after"]} for each in saved["changes"]
        ],
        "own": [each.version for each in found],
    }
