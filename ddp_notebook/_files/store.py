"""A trial's folder of kept files. `before` and `after` in it mirror the file system, so `cp` can restore by hand."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

Side = Literal["before", "after"]
SMALL = 2**20  # bytes; a file under this is cheap to copy
ANNEX = ".ddp_notebook-"  # starts the name of a store's part on another file system
_CLONE = 0x40049409  # Linux's FICLONE


def place(store: Path, side: Side, path: str) -> Path:
    return store / side / path.lstrip("/")


def stash(store: Path, side: Side, path: str, move: Callable[[str, Path], None]) -> bool:
    """Link or rename a file into the store, which takes no time whatever its size. False where it cannot be done."""
    target = place(store, side, path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):
        move(path, target)
        return True
    for annex in _annexes(store, path) if os.lstat(path).st_size >= SMALL else ():
        is_new, there = not annex.exists(), place(annex, side, path)
        try:
            annex.mkdir(mode=0o700, exist_ok=True)
            there.parent.mkdir(parents=True, exist_ok=True)
            target.symlink_to(there)  # first, so that a kill cannot leave the file where nothing points to it
            move(path, there)
        except OSError:
            target.unlink(missing_ok=True)
            if is_new:
                shutil.rmtree(annex, ignore_errors=True)
            continue
        if is_new:
            (store / f"annex-{len(list(store.glob('annex-*')))}").symlink_to(annex)
        return True
    return False


def copy(source: str | Path, target: Path, most: float = float("inf")) -> None:
    """Either all of it reaches the disk, or `target` is as it was. A file system that can clone knows no `most`."""
    import fcntl

    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{ANNEX}{os.getpid()}")
    try:
        with open(source, "rb") as original, open(partial, "wb") as duplicate:
            try:
                fcntl.ioctl(duplicate, _CLONE, original.fileno())
            except OSError:
                if os.fstat(original.fileno()).st_size > min(most, shutil.disk_usage(target.parent).free // 2):
                    raise OSError(errno.EFBIG, "it is too large to copy") from None
                shutil.copyfileobj(original, duplicate, SMALL)
            duplicate.flush()
            os.fsync(duplicate)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def remove(store: Path) -> None:
    remove_annexes(store, if_empty=False)
    shutil.rmtree(store, ignore_errors=True)


def remove_annexes(store: Path, *, if_empty: bool) -> None:
    for annex in (link.readlink() for link in store.glob("annex-*")):
        if annex.name == ANNEX + store.name and not (if_empty and any(files for _, _, files in os.walk(annex))):
            shutil.rmtree(annex, ignore_errors=True)


def _annexes(store: Path, path: str) -> Iterator[Path]:
    """On the file's own file system, as far from it as we may write."""
    device = os.lstat(path).st_dev
    for folder in reversed(Path(path).parents):
        if folder.stat().st_dev == device and os.access(folder, os.W_OK):
            yield folder / (ANNEX + store.name)
