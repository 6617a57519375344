"""Lists the stores, and removes those that hold nothing that the user would miss."""

import contextlib
import functools
import os
import shlex
import shutil
import time
from pathlib import Path

from ddp_notebook._errors import WrongCall
from ddp_notebook._files import settling, store, stores
from ddp_notebook._files.journal import UNFINISHED
from ddp_notebook._remote import report as remote_writes

DAYS_KEPT = 7
UNDONE_KEPT = 10  # stores that hold nothing but trials' own versions
_SECONDS_TO_LOCK = 60  # a store younger than this may not have its owner's lock yet
_BYTES_WORTH_A_NOTE = 10 * 2**30


class KeptFiles:
    """One store. Other trials may be removing it, so each question may raise an OSError."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._names = folder, set(os.listdir(folder))

    @property
    def is_running(self) -> bool:
        if "owner" not in self._names:
            return self.age < _SECONDS_TO_LOCK
        with contextlib.suppress(BlockingIOError), stores.alone_with(self.folder):
            return False
        return True

    @property
    def is_cut_off(self) -> bool:
        """Or still running."""
        return UNFINISHED in self._names or settling.SETTLED not in self._names

    @property
    def is_undone(self) -> bool:
        return not self._names.isdisjoint(("after", "waiting", stores.DISPOSABLE))

    @property
    def age(self) -> float:
        return (
            time.time() - (self.folder / (settling.SETTLED if settling.SETTLED in self._names else "")).stat().st_mtime
        )

    @property
    def worked_in(self) -> str:
        return os.fsdecode((self.folder / "owner").read_bytes()) if "owner" in self._names else ""

    @functools.cached_property
    def has_originals(self) -> bool:
        return any(map(os.path.getsize, store.files_in(self.folder, "before")))

    @property
    def has_dear_versions(self) -> bool:
        """Those of a whole run that "auto" undid, and those that may not be the trial's."""
        return stores.DISPOSABLE not in self._names and any(store.files_in(self.folder, "after"))

    @property
    def is_disposable(self) -> bool:
        return not self.is_cut_off and self.is_undone and not self.has_originals and not self.has_dear_versions

    @property
    def size(self) -> int:
        """What removing it would free."""
        found = map(os.stat, (*store.files_in(self.folder, "before"), *store.files_in(self.folder, "after")))
        return sum(status.st_size for status in found if status.st_nlink == 1)


def every() -> list[KeptFiles]:
    """The newest first."""
    found = []
    for folder in sorted(stores.named("").glob("*"), reverse=True):
        with contextlib.suppress(OSError):
            found.append(KeptFiles(folder))
    return found


def tidy(*, has_grown: bool) -> list[str]:
    """Returns a note for each store that was cut off. Sizes are only added up when a store `has_grown`."""
    notes, undone, lasting = [], [], 0
    for kept in every():
        with contextlib.suppress(OSError, ValueError, WrongCall):  # one that cannot be read stays
            if kept.is_cut_off:
                notes += [] if kept.is_running else _cut_off(kept)
            elif not kept.is_undone:
                if kept.age > DAYS_KEPT * 86_400 and not settling.read(kept.folder).undone:  # as its result has said
                    store.remove(kept.folder)
            elif has_grown or kept.age > DAYS_KEPT * 86_400:
                if (kept.folder / stores.DISPOSABLE).exists() or kept.is_disposable:
                    undone.append(kept)
                lasting += kept.size if has_grown and not kept.is_disposable else 0
    room = shutil.disk_usage(stores.home()).free
    if lasting > min(room, _BYTES_WORTH_A_NOTE):
        notes.append(f"Earlier trials keep {lasting / 2**30:,.1f} GiB of files for you. See `ddp-notebook files`.")
    for number, kept in enumerate(undone):
        with contextlib.suppress(OSError):
            room -= kept.size
            if number >= UNDONE_KEPT or (number and room < 0) or kept.age > DAYS_KEPT * 86_400:
                store.remove(kept.folder, "after" if kept.has_originals else "")
    return notes


def restoring(folder: Path | str) -> str:
    return f"ddp-notebook files restore {shlex.quote(str(folder))}"


def _cut_off(kept: KeptFiles) -> list[str]:
    remote_writes.settle(folder := kept.folder)
    if not (folder / "journal").exists() or not _has_changes(folder):
        if kept.age > _SECONDS_TO_LOCK and not kept.has_originals and not kept.has_dear_versions:
            store.remove(folder)
        return []
    if (folder / "told").exists() and kept.worked_in != os.getcwd():
        return []
    if (folder / "told").exists() and not kept.has_originals and kept.age > DAYS_KEPT * 86_400:
        return []
    (folder / "told").touch()
    return [
        f"An earlier trial in {kept.worked_in} was cut off, and not all of its changes to files have been taken back. "
        f"Your versions are in {folder / 'before'}, under their own paths, until you free them. To put them back, run "
        f"`{restoring(folder)}`"
    ]


def _has_changes(folder: Path) -> bool:
    settled = settling.settle(folder, is_late=True)
    return bool(settled.left if settled.undone else settled.files(folder)) or any(store.files_in(folder, "before"))
