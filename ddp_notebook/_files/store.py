"""A trial's folder of kept files. `before` and `after` in it mirror the file system, so `cp` can restore by hand."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from ddp_notebook._files.descriptors import OpenHere
from ddp_notebook._files.journal import Earlier, PathState

SMALL = 2**20  # bytes; a file under this is cheap to copy
ANNEX = ".ddp_notebook-"  # starts the name of a store's part on another file system
RESERVE = "reserve"  # a file that holds the room that an undo needs for folders
_CLONE = 0x40049409  # Linux's FICLONE


def before(layer: int) -> str:
    return f"before-{layer}" if layer else "before"


def place(store: Path, side: str, path: str) -> str:
    return f"{store}/{side}{path}"


def kept_file(store: Path, entry: Earlier) -> str:
    kept = place(store, before(entry.layer), entry.path)
    return os.readlink(kept) if os.path.islink(kept) else kept


def files_in(store: Path, side: Literal["before", "after"]) -> Iterator[str]:
    for top in sorted(store.glob(f"{side}*")):
        for folder, _, names in os.walk(top):
            yield from (path for name in sorted(names) if os.path.isfile(path := os.path.join(folder, name)))


def stash(store: Path, side: str, path: str, move: Callable[[str, str], None], *, may_annex: bool) -> bool:
    """Link or rename a file into the store, which takes no time whatever its size. False where it cannot be done."""
    target = place(store, side, path)
    with contextlib.suppress(OSError):
        try:
            move(path, target)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            move(path, target)
        return True
    for annex in _annexes(store, path) if may_annex else ():
        is_new, there = not annex.exists(), place(annex, side, path)
        try:
            annex.mkdir(mode=0o700, exist_ok=True)
            if is_new:
                (store / f"annex-{len(list(store.glob('annex-*')))}").symlink_to(annex)
            for each in (there, target):
                os.makedirs(os.path.dirname(each), exist_ok=True)
            os.symlink(there, target)  # first, so that a kill cannot leave the file where nothing points to it
            move(path, there)
            return True
        except OSError:
            if os.path.islink(target):
                os.unlink(target)
            if is_new:
                shutil.rmtree(annex, ignore_errors=True)
    return False


def copy(source: str, target: str, here: OpenHere, most: float = float("inf"), like: PathState | None = None) -> None:
    """Either all of it reaches the disk, or `target` is as it was. A file system that can clone knows no `most`."""
    import fcntl

    os.makedirs(folder := os.path.dirname(target), exist_ok=True)
    partial = Path(folder, f"{ANNEX}{os.getpid()}")
    try:
        with here.opened(source, os.O_RDONLY) as original, open(partial, "wb", buffering=0) as duplicate:
            partial.chmod(0o600)
            try:
                fcntl.ioctl(duplicate, _CLONE, original)
            except OSError:
                if (size := os.fstat(original).st_blocks * 512) > most:
                    raise OSError(errno.EROFS, "it is too large to copy") from None
                if size > SMALL and size > shutil.disk_usage(folder).free // 2:
                    raise OSError(errno.ENOSPC, "there is no room for a copy") from None
                pour(original, duplicate.fileno(), os.fstat(original).st_size)
            os.fsync(duplicate)
        if like:
            set_time_and_permissions(partial, like)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def pour(source: int, target: int, size: int, start: int = 0) -> None:
    """Makes `target` hold the source's bytes from `start` to `size`. It frees none of its room before it is done."""
    position, is_sparse = start, os.fstat(source).st_blocks * 512 < size
    while position < size:
        if is_sparse:  # as LMDB's files are, by up to terabytes
            position = min(_next_data(source, position, size), start + _next_data(target, position - start, size))
        if not (data := os.pread(source, min(SMALL, max(size - position, 0)), position)):
            break
        position += os.pwrite(target, data, position - start)
    os.ftruncate(target, size - start)


def set_permissions(path: str | Path, like: PathState) -> None:
    now = PathState.of(path)
    if is_anothers := like.owner not in (None, now.owner):
        with contextlib.suppress(OSError):  # only root may give a file away
            os.chown(path, *like.owner or (-1, -1))
    if is_anothers or like.mode != now.mode:
        with contextlib.suppress(OSError):  # not every file system has modes
            os.chmod(path, like.mode)


def set_time_and_permissions(path: str | Path, like: PathState) -> None:
    with contextlib.suppress(OSError):  # only the owner may
        os.utime(path, ns=(os.stat(path).st_atime_ns, like.modified))
    set_permissions(path, like)


def reserve(store: Path, blocks: int) -> None:
    with contextlib.suppress(OSError), open(store / RESERVE, "ab", buffering=0) as file:
        file.write(b"." * 4096 * blocks)


def remove(store: Path, side: str = "") -> None:
    """All of it, or one side."""
    for folder in (*_linked_annexes(store), store):
        shutil.rmtree(folder / side, ignore_errors=True)
    remove_empty_annexes(store)


def remove_empty_annexes(store: Path) -> None:
    for annex in _linked_annexes(store):
        if not any(files for _, _, files in os.walk(annex)):
            shutil.rmtree(annex, ignore_errors=True)


def _next_data(source: int, position: int, size: int) -> int:
    offset = os.lseek(source, 0, os.SEEK_CUR)  # the descriptor may be the user's
    try:
        return min(os.lseek(source, position, os.SEEK_DATA), size)
    except OSError as error:
        return size if error.errno == errno.ENXIO else position
    finally:
        os.lseek(source, offset, os.SEEK_SET)


def _linked_annexes(store: Path) -> list[Path]:
    return [annex for link in store.glob("annex-*") if (annex := link.readlink()).name == ANNEX + store.name]


def _annexes(store: Path, path: str) -> Iterator[Path]:
    """On the file's own file system, as far from it as we may write."""
    device = os.lstat(path).st_dev
    for folder in reversed(Path(path).parents):
        if folder.stat().st_dev == device and os.access(folder, os.W_OK):
            yield folder / (ANNEX + store.name)
