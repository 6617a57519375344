"""Where trials' stores are, who owns one, and what becomes of it when its trial ends, or its kernel does."""

import collections
import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from ddp_notebook._errors import WrongCall
from ddp_notebook._files import journal, settling, store
from ddp_notebook._files.changes import Files
from ddp_notebook._files.journal import UNFINISHED, PathState
from ddp_notebook._files.settling import Settled
from ddp_notebook._files.undoing import Undo
from ddp_notebook._remote import report as remote_writes
from ddp_notebook._remote.report import RemoteReport

DISPOSABLE = "disposable"  # a file in a store whose `after` the user has meant to lose
CONNECTIONS = "connections"  # a file with a line for each
_WAITING = "waiting"  # a file that lists what an undo had to leave, since another trial's version may be in the way
_UNDOING = "undoing"  # a file that is in a store during its undo
_SECONDS_FOR_RANKS = 3.0  # to end, where no lock can say that they have
_FINISH = "import sys; sys.path.append(sys.argv[1]); from ddp_notebook._files import stores; stores.finish(sys.argv[2])"
owned: set[Path] = set()
_watchdogs: set[subprocess.Popen[bytes]] = set()


@dataclass(frozen=True)
class StoreReport:
    files: Files = field(default_factory=Files)
    notes: tuple[str, ...] = ()
    remote: RemoteReport = field(default_factory=RemoteReport)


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
    """The kernel and each listener hold a lock that dies with them, which is how an abandoned store is told."""
    import fcntl

    try:
        folder.mkdir(parents=True, exist_ok=True)
        owner = open(folder / "owner", "a+b", buffering=0)  # noqa: SIM115
    except OSError as error:
        raise WrongCall(f"Cannot make {folder}: {error.strerror}. Free some room, or set XDG_STATE_HOME.") from error
    with owner:
        with contextlib.suppress(OSError):
            fcntl.lockf(owner, fcntl.LOCK_SH)
            if not owner.tell():
                owner.write(os.getcwdb())
        owned.add(folder)
        try:
            yield
        finally:
            owned.discard(folder)


@contextlib.contextmanager
def alone_with(folder: Path, *, waits: bool = False) -> Iterator[None]:
    """Raises BlockingIOError while the store's trial runs."""
    import fcntl

    if folder in owned:
        raise BlockingIOError
    with open(folder / "owner", "a+b") as owner:
        try:
            fcntl.lockf(owner, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError):
            raise BlockingIOError from None
        except OSError:  # some cluster file systems have no locks
            if time.time() - os.stat(folder / "journal").st_mtime < _SECONDS_FOR_RANKS or waits:
                time.sleep(_SECONDS_FOR_RANKS)
        yield


@contextlib.contextmanager
def outlived(folder: Path) -> Iterator[None]:
    """Owns the store. Should this process die meanwhile, a shell that waits for its word has the store finished."""
    command = ["/bin/sh", "-c", 'read word || exec "$@"', "sh", sys.executable, "-c", _FINISH]
    with owning(folder), contextlib.ExitStack() as exits:
        with contextlib.suppress(OSError):  # the next trial would then give the command
            watchdog = subprocess.Popen(
                [*command, str(Path(__file__).parents[2]), str(folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
            exits.callback(watchdog.communicate, b"\n")
            _watchdogs.add(watchdog)
            exits.callback(_watchdogs.discard, watchdog)
        yield


def _forget_watchdogs() -> None:
    """A fork that held a watchdog's pipe open would keep it waiting."""
    while _watchdogs:
        if pipe := (watchdog := _watchdogs.pop()).stdin:
            pipe.close()
            watchdog.stdin, watchdog.returncode = None, 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_watchdogs)


def finish(name: str, *, waits: bool = True) -> None:
    """Does what a kernel that has died would have done."""
    with contextlib.suppress(OSError), alone_with(folder := Path(name), waits=waits):
        remote, settled = remote_writes.settle(folder), settling.settle(folder)
        if is_due(settled.undoes, settled.files(folder)) or remote.must_undo or (folder / _UNDOING).exists():
            settled = _undo(folder, settled)
            if not settled.left and not settled.doubts:
                (folder / UNFINISHED).unlink(missing_ok=True)
        if waits and not settled.files(folder):
            store.remove(folder)


@contextlib.contextmanager
def between_cells(folder: Path) -> Iterator[None]:
    """A store for what live ranks write while no cell runs. It stays as they wrote it."""
    with owning(folder):
        yield
        with contextlib.suppress(OSError):
            close(folder, "never")


@contextlib.contextmanager
def for_measures() -> Iterator[Path]:
    """A store that keeps nothing of the user's, so that the clean-up removes it if this process dies."""
    folder = named(new_name())
    try:
        with owning(folder):
            yield folder
    finally:
        store.remove(folder)


def is_due(undoes: journal.Undoes, files: Files) -> bool:
    return undoes == "always" or (undoes == "on damage" and bool(files.changed or files.removed))


def close(folder: Path, undoes: journal.Undoes) -> StoreReport:
    """Call it when the ranks are gone, or at rest. A store with nothing to tell is removed."""
    counts: collections.Counter[tuple[str, int]] = collections.Counter()
    with contextlib.suppress(FileNotFoundError, ValueError):
        counts.update(tuple(json.loads(line)) for line in (folder / CONNECTIONS).read_bytes().splitlines())
    report = StoreReport(remote=remote_writes.settle(folder, undoes, counts))
    if (folder / "journal").exists():
        settled = settling.settle(folder)
        if is_due(undoes, settled.files(folder)) or report.remote.must_undo:
            settled = _undo(folder, replace(settled, undoes=undoes))
        (folder / UNFINISHED).unlink(missing_ok=True)
        notes = tuple(map(_refusal, settled.refused[:3]))
        report = StoreReport(settled.files(folder), notes, report.remote)
    if not report.files and not (folder / _WAITING).exists():
        store.remove(folder)
    return report


def undo(folder: Path, *, is_asked: bool = True) -> Settled:
    """Also of a trial or an undo that was cut off. Unless it `is_asked` for by the user, "auto" has chosen it."""
    if not (folder / settling.SETTLED).exists() and not (folder / "journal").exists():
        raise WrongCall(f"The files that were kept in {folder} are gone, so nothing was put back.")
    with contextlib.nullcontext() if folder in owned else outlived(folder):
        settled = settling.settle(folder, is_late=True)
        was_chosen = settled.undoes == "on damage" and (settled.undone or (folder / UNFINISHED).exists())
        settled = _undo(folder, replace(settled, undoes="always" if is_asked and not was_chosen else "on damage"))
        (folder / UNFINISHED).unlink(missing_ok=True)
        return settled


def _undo(folder: Path, settled: Settled) -> Settled:
    import fcntl

    descriptor = os.open(folder.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # one undo at a time, since they may meet in a file
        if (folder / settling.SETTLED).exists() and (saved := settling.read(folder)).undone:
            settled = saved
        settled, _ = _run(folder, settled, _waiting(folder) if settled.undone else None)
        return _with_overlapping(folder, settled)
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _run(folder: Path, settled: Settled, only: Collection[str] | None) -> tuple[Settled, bool]:
    """Also whether any file was put back."""
    is_precious = settled.undoes != "always" or not settled.is_sure or bool(settled.unheard)
    is_resumed = (folder / _UNDOING).exists()
    (folder / store.RESERVE).unlink(missing_ok=True)
    for mark in (UNFINISHED, _UNDOING) if not settled.undone else ():
        with contextlib.suppress(OSError):
            (folder / mark).touch()
    running = Undo(folder, settled, is_precious=is_precious, is_resumed=is_resumed)
    settled = running.run(only)
    if not settling.write(folder, settled) and not is_precious:  # the trial has filled the disk
        store.remove(folder, "after")
        settling.write(folder, settled := replace(settled, has_after=False))
    with contextlib.suppress(OSError):
        (folder / _UNDOING).unlink(missing_ok=True)
        if not is_precious:
            (folder / DISPOSABLE).touch()
        made = (each for each in settled.changes if each.layers[0].was.kind == "none")
        waiting = [
            *settled.left,
            *(each.path for each in made if each.after.kind == "none" or os.path.isdir(each.path)),
        ]
        (folder / _WAITING).write_text(json.dumps(waiting)) if waiting else (folder / _WAITING).unlink(missing_ok=True)
    return settled, running.has_put_back


def _with_overlapping(folder: Path, settled: Settled) -> Settled:
    """What this undo has put back may be the version of a trial that ended sooner, and could not take it back."""
    paths = {change.path for change in settled.changes}
    began = PathState.of(folder / "owner").modified
    ended_since = (each.parent for each in folder.parent.glob(f"*/{_WAITING}") if PathState.of(each).modified >= began)
    shared = {other: paths.intersection(_waiting(other)) for other in ended_since}
    has_moved = any(only for other, only in shared.items() if other != folder)
    while has_moved:
        has_moved = False
        for other, only in sorted(shared.items()):
            with contextlib.suppress(OSError, ValueError, WrongCall):
                if only := only.intersection(_waiting(other)):
                    again, has_put_back = _run(other, settling.read(other), only)
                    settled, has_moved = again if other == folder else settled, has_moved or has_put_back
    return settled


def _waiting(folder: Path) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads((folder / _WAITING).read_bytes()))
    return list(settling.read(folder).left) if (folder / settling.SETTLED).exists() else []


def _refusal(reason: str) -> str:
    return (
        f"A change was refused, since it could not have been put back: {reason}. If you only read that file, open it "
        'for reading. To let the change happen, pass files="keep" (--files keep).'
    )
