"""Where trials' stores are, who owns one, and how long it lasts."""

import contextlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ddp_notebook._errors import WrongCall
from ddp_notebook._files import store, undoing
from ddp_notebook._files.changes import Files

DAYS_KEPT = 7
UNDONE_KEPT = 10  # stores that hold nothing but trials' own versions
_SECONDS_TO_LOCK = 60  # a store younger than this may not have its owner's lock yet
_owned: set[Path] = set()


def home() -> Path:
    """On a disk that outlasts the machine's next start, unless the user has none that can be written."""
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "ddp_notebook")
    for folder in (state, Path(tempfile.gettempdir(), f"ddp_notebook-{os.getuid()}")):
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid == os.geteuid() and os.access(folder, os.W_OK):
                return folder.resolve()
    raise WrongCall(f"Cannot write {state}, where a trial keeps the files that it changes. Set XDG_STATE_HOME.")


def new_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def named(name: str) -> Path:
    return home() / "files" / name


@contextlib.contextmanager
def owning(folder: Path) -> Iterator[None]:
    """The lock dies with this process, which is how a later trial tells a store that was abandoned."""
    import fcntl

    try:
        folder.mkdir(parents=True, exist_ok=True)
        _owned.add(folder)
        owner = open(folder / "owner", "a+b", buffering=0)  # noqa: SIM115
    except OSError as error:
        raise WrongCall(f"Cannot make {folder}: {error.strerror}. Free some room, or set XDG_STATE_HOME.") from error
    with owner:
        with contextlib.suppress(OSError):
            fcntl.lockf(owner, fcntl.LOCK_SH)
            owner.write(os.getcwdb())
        try:
            yield
        finally:
            _owned.discard(folder)


@contextlib.contextmanager
def for_measures() -> Iterator[Path]:
    """A store that keeps nothing of the user's, so that `tidy` removes it if this process dies."""
    folder = named(new_name())
    try:
        with owning(folder):
            yield folder
    finally:
        store.remove(folder)


def close(folder: Path) -> Files:
    """A store with nothing to tell is removed."""
    files = undoing.settle(folder) if (folder / "journal").exists() else Files()
    if not files:
        store.remove(folder)
    return files or Files()


def tidy(*, has_grown: bool) -> list[str]:
    """Removes the stores that have had their time. Returns a note for each that a dead process left files in.

    Their sizes are only added up when a store `has_grown`, since that reads every one.
    """
    notes, undone = [], []
    for folder in sorted(set(named("").glob("*")) - _owned, reverse=True):
        with contextlib.suppress(OSError, ValueError):  # another trial may be tidying too
            if not (folder / undoing.SETTLED).exists():
                notes += _abandoned(folder)
            elif _age(folder / undoing.SETTLED) > DAYS_KEPT * 86_400:
                store.remove(folder)
            elif has_grown and (folder / "after").exists() and not _files_in(folder / "before"):
                undone.append(folder)
    room = shutil.disk_usage(home()).free
    for number, folder in enumerate(undone):
        with contextlib.suppress(OSError):
            room -= sum(file.stat().st_size for file in _files_in(folder / "after"))
            if number >= UNDONE_KEPT or (number and room < 0):
                store.remove(folder)
    return notes


def _abandoned(folder: Path) -> list[str]:
    import fcntl

    with open(folder / "owner", "r+b") as owner:
        fcntl.lockf(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises while its trial runs
        worked_in = owner.read()
    if not (kept := _files_in(folder / "before")):
        if _age(folder) > _SECONDS_TO_LOCK:
            store.remove(folder)
        return []
    if (folder / "told").exists() and worked_in != os.getcwdb():
        return []
    (folder / "told").touch()
    return [
        f"An earlier trial was cut off after it had changed or removed {len(kept):,} of your files, such as "
        f"/{kept[0].relative_to(folder / 'before')}. Your versions are in {folder / 'before'}, under their own paths. "
        f"They stay there until you remove {folder}."
    ]


def _files_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime
