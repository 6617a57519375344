"""A rank's side of guarding files. Where no filter hears its system calls, it hears what it can of Python's."""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ddp_notebook._files import audit, caches, listening, listings
from ddp_notebook._files.journal import Remark, Undoes
from ddp_notebook._files.keeping import FileOperation, Keeper, StoreClosed
from ddp_notebook._files.plan import GuardPlan
from ddp_notebook._internals import patching, seccomp
from ddp_notebook._internals.lookup import Name
from ddp_notebook._internals.processes import run_in_spawned

Operations = Iterator[FileOperation]
_REWRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_H5PY_MODES = {
    "w": _REWRITING,
    "a": os.O_RDWR | os.O_CREAT,
    "r+": os.O_RDWR,
    **dict.fromkeys(("x", "w-"), os.O_RDWR | os.O_CREAT | os.O_EXCL),
}


class FileGuard:
    def __init__(self, plan: GuardPlan, *, lists: bool) -> None:
        self._lists = lists and not listening.is_heard
        if not listening.is_heard:
            os.makedirs(plan.store, exist_ok=True)
        self._follow(plan)

    def move_to(self, store: str, undoes: Undoes) -> None:
        """Changes from now on are kept in the store of that name."""
        folder = os.path.join(os.path.dirname(self.plan.store), store)
        if (plan := self.plan._replace(store=folder, undoes=undoes)) != self.plan:
            self._follow(plan)

    @property
    def has_news(self) -> bool:
        """Whether the store holds anything for the kernel to tell."""
        with contextlib.suppress(FileNotFoundError):
            return os.listdir(self.plan.store) != ["owner"]
        return False

    def _follow(self, plan: GuardPlan) -> None:
        self.plan, self._keeper = plan, Keeper(plan, [os.getpid()])
        if self._lists:
            audit.unheard(self._list)

    def keep(self, operations: Operations) -> None:
        for operation in operations:
            try:
                if not self._keeper.ignores(operation):
                    self._keeper.before(threading.get_ident(), operation)
            except StoreClosed:
                return

    def on_variable(self, name: bytes, value: bytes) -> None:
        """A script may choose its own caches."""
        if (variable := os.fsdecode(name)) in caches.BY_VARIABLE:
            folders = caches.folders({**os.environ, variable: os.fsdecode(value)})
            if new := set(folders).difference(caches.folders()):
                self._keeper.remark(*(Remark("cache", folder) for folder in new))

    def _list(self) -> None:
        with contextlib.suppress(OSError, StoreClosed):
            self._keeper.held(lambda: listings.take(self.plan.store))


def install(mark: audit.Mark = lambda hook: hook, plan: GuardPlan | None = None, *, lists: bool = False) -> FileGuard:
    """For good, with the plan of the listener that this process has joined. `mark` hides the hook from a compiler.

    Without a filter, it `lists` the working folder, so that what it does not hear can be told afterwards.
    """
    plan = plan or listening.joined
    assert plan
    guard = FileGuard(plan, lists=lists)
    audit.listen({"os.putenv": guard.on_variable}, mark)
    if listening.is_heard:
        patching.wrap((signal, "signal"), _restarting_after_children)
        return guard

    def hear(operations: Callable[..., Operations], *arguments: object) -> None:
        guard.keep(operations(*arguments))

    audit.listen({event: functools.partial(hear, operations) for event, operations in _AUDITED.items()}, mark)
    before_native_writes(guard.keep)
    run_in_spawned(__name__, lambda: f"install(plan={guard.plan!r})")
    return guard


def before_native_writes(hear: Callable[[Operations], object]) -> None:
    def around(operations: Callable[..., Operations], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        audit.unheard(hear, operations(*args, **kwargs))
        return original(*args, **kwargs)

    for name, operations in _NATIVE_WRITERS.items():
        patching.wrap(Name(name, optional=True), functools.partial(around, operations))


def _restarting_after_children(original: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    """A call that is held back can be interrupted, as a mkdir never is, by the end of a DataLoader's worker."""
    earlier = original(signalnum, handler)
    if signalnum in (signal.SIGCHLD, signal.SIGPROF, signal.SIGVTALRM, signal.SIGWINCH):
        signal.siginterrupt(signalnum, False)
    return earlier


def _opened(path: Any, mode: str | None, flags: int) -> Operations:
    if flags & seccomp.WRITING and not isinstance(path, int):
        # The event does not say if os.open was given a dir_fd, and a rewrite would empty a namesake here.
        is_certain = mode or os.path.isabs(path) or not flags & os.O_TRUNC
        yield from _at("open", path, flags=flags if is_certain else flags & ~(os.O_TRUNC | os.O_APPEND))


def _moved(kind: str, source: Any, target: Any, source_folder: int, target_folder: int) -> Operations:
    yield FileOperation(kind, _name(source, source_folder), _name(target, target_folder))


def _at(kind: str, path: Any, folder: int = -1, flags: int = 0) -> Operations:
    """For a call that follows links."""
    if isinstance(path, int):
        yield FileOperation(kind, path_of(path), is_by_descriptor=True)
    elif isinstance(path, (str, bytes, os.PathLike)):
        name = _name(path, folder)
        yield FileOperation(kind, os.path.realpath(name), "", flags, name.startswith(("/proc/", "/dev/")))


def _on(kind: str, path: Any, folder: int, target: Any = "") -> Operations:
    """For a call that acts on a link itself."""
    yield FileOperation(kind, _name(path, folder), os.fsdecode(target))


def _name(path: Any, folder: int) -> str:
    whole = os.path.join(path_of(folder) if folder >= 0 else "", os.fsdecode(path))
    parent, name = os.path.split(whole.rstrip("/") or "/")
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _connected(database: Any) -> Operations:
    name = os.fsdecode(database).removeprefix("file:").partition("?")[0]
    for ending in ("", "-wal") if name not in ("", ":memory:") else ():
        yield from _at("share", name + ending)


def _rewritten(position: int, keyword: str) -> Callable[..., Operations]:
    def operations(*args: Any, **kwargs: Any) -> Operations:
        return _at("open", args[position] if len(args) > position else kwargs.get(keyword), flags=_REWRITING)

    return operations


def _opened_by_h5py(file: object, name: Any = None, mode: str = "r", *_: object, **__: object) -> Operations:
    if mode in _H5PY_MODES:
        yield from _at("open", name, flags=_H5PY_MODES[mode])


_AUDITED: dict[str, Callable[..., Operations]] = {
    "open": _opened,
    "os.chmod": lambda path, mode, folder: _at("permit", path, folder),
    "os.link": functools.partial(_moved, "link"),
    "os.mkdir": lambda path, mode, folder: _on("make", path, folder),
    "os.remove": lambda path, folder: _on("remove", path, folder),
    "os.rename": functools.partial(_moved, "rename"),
    "os.rmdir": lambda path, folder: _on("remove", path, folder),
    "os.symlink": lambda target, path, folder: _on("symlink", path, folder, target),
    "os.truncate": lambda path, length: _at("resize", path),
    "os.utime": lambda path, times, nanoseconds, folder: _at("date", path, folder),
    "sqlite3.connect": _connected,
}
# These open their files in native code, which raises no audit event.
_NATIVE_WRITERS: dict[str, Callable[..., Operations]] = {
    "torch:_C.PyTorchFileWriter.__init__": _rewritten(1, "file_name"),
    "torch:_C.ScriptModule.save": _rewritten(1, "filename"),
    "torch:_C._autograd._ProfilerResult.save": _rewritten(1, "path"),
    "safetensors.torch:serialize_file": _rewritten(1, "filename"),
    "safetensors.numpy:serialize_file": _rewritten(1, "filename"),
    "pyarrow.parquet:ParquetWriter.__init__": _rewritten(1, "where"),
    "h5py:File.__init__": _opened_by_h5py,
}
