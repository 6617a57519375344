"""Hears of each change to a file before it happens, in this process and in those that multiprocessing starts."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import wrapt

from ddp_notebook._files import audit, descriptors
from ddp_notebook._files.keeping import Change, Keeper
from ddp_notebook._internals.processes import run_in_spawned

Changes = Iterator[tuple[Change, str]]
_H5PY_MODES: dict[str, Change] = {"w": "rewrite", "a": "edit", "r+": "edit", "x": "touch", "w-": "touch"}


class Watch(NamedTuple):
    store: str
    scratch: str  # the trial's own temporary folder
    is_strict: bool


class Guard:
    def __init__(self, watch: Watch) -> None:
        self.move_to(watch)

    def move_to(self, watch: Watch) -> None:
        """Changes from now on are kept in that store."""
        self.watch, self.keeper = watch, Keeper(Path(watch.store), watch.scratch, is_strict=watch.is_strict)


def install(watch: Watch, mark: audit.Mark = lambda hook: hook) -> Guard:
    """It cannot be taken out again. `mark` hides the hook from a compiler."""
    guard = Guard(watch)

    def keep(changes: Changes) -> None:
        for change, path in changes:
            guard.keeper.before(change, path)

    def hear(changes: Callable[..., Changes], *arguments: object) -> None:
        keep(changes(*arguments))

    audit.listen({event: functools.partial(hear, changes) for event, changes in _AUDITED.items()}, mark)
    before_native_writes(keep)
    run_in_spawned(__name__, lambda: f"install({guard.watch!r})")
    return guard


def before_native_writes(hear: Callable[[Changes], object]) -> None:
    for module, name, changes in _NATIVE_WRITERS:
        wrapt.register_post_import_hook(functools.partial(_wrap, hear, name, changes), module)


def _opened(path: Any, mode: str | None, flags: int) -> Changes:
    if not flags & descriptors.WRITING or isinstance(path, int):
        return
    if flags & os.O_EXCL or not flags & (descriptors.WRITING ^ os.O_CREAT):
        yield from _at("touch", path)
    elif flags & os.O_TRUNC:
        # The event does not say if os.open was given a dir_fd, and "rewrite" would empty a namesake here.
        yield from _at("rewrite" if mode or os.path.isabs(path) else "edit", path)
    else:
        yield from _at("append" if flags & os.O_APPEND else "edit", path)


def _renamed(source: Any, target: Any, source_folder: int, target_folder: int) -> Changes:
    old, new = _name(source, source_folder), _name(target, target_folder)
    if not os.path.lexists(old):
        return
    yield from (("displace", old), ("displace", new), ("touch", new))
    for folder, folders, files in () if os.path.islink(old) else os.walk(old):
        for name in (*folders, *files):
            yield "displace", (path := os.path.join(folder, name))
            if not os.path.islink(new):
                yield "arrive", new + path.removeprefix(old)


def _linked(source: Any, target: Any, source_folder: int, target_folder: int) -> Changes:
    yield from _on("displace", source, source_folder)
    yield from _at("displace", source, source_folder)
    yield from _on("touch", target, target_folder)


def _at(change: Change, path: Any, folder: int = -1) -> Changes:
    """For a call that follows links."""
    if isinstance(path, int):
        path = path_of(path)
    if isinstance(path, (str, bytes, os.PathLike)):
        yield change, os.path.realpath(_name(path, folder))


def _on(change: Change, path: Any, folder: int = -1) -> Changes:
    """For a call that acts on a link itself."""
    yield change, _name(path, folder)


def _name(path: Any, folder: int) -> str:
    whole = os.path.join(path_of(folder) if folder >= 0 else "", os.fsdecode(path))
    parent, name = os.path.split(whole.rstrip("/") or "/")
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _connected(database: Any) -> Changes:
    name = os.fsdecode(database).removeprefix("file:").partition("?")[0]
    for ending in ("", "-wal") if name not in ("", ":memory:") else ():
        yield from _at("share", name + ending)


def _rewritten(position: int, keyword: str) -> Callable[..., Changes]:
    return lambda *args, **kwargs: _at("rewrite", args[position] if len(args) > position else kwargs.get(keyword))


def _opened_by_h5py(file: object, name: Any = None, mode: str = "r", *_: object, **__: object) -> Changes:
    if mode in _H5PY_MODES:
        yield from _at(_H5PY_MODES[mode], name)


_AUDITED: dict[str, Callable[..., Changes]] = {
    "open": _opened,
    "os.chmod": lambda path, mode, folder: _at("touch", path, folder),
    "os.link": _linked,
    "os.mkdir": lambda path, mode, folder: _on("touch", path, folder),
    "os.remove": lambda path, folder: _on("remove", path, folder),
    "os.rename": _renamed,
    "os.rmdir": lambda path, folder: _on("remove", path, folder),
    "os.symlink": lambda source, path, folder: _on("touch", path, folder),
    "os.truncate": lambda path, length: _at("edit", path),
    "os.utime": lambda path, times, nanoseconds, folder: _at("touch", path, folder),
    "sqlite3.connect": _connected,
}
# These open their files in native code, which raises no audit event.
_NATIVE_WRITERS: tuple[tuple[str, str, Callable[..., Changes]], ...] = (
    ("torch", "_C.PyTorchFileWriter.__init__", _rewritten(1, "file_name")),
    ("torch", "_C.ScriptModule.save", _rewritten(1, "filename")),
    ("torch", "_C._autograd._ProfilerResult.save", _rewritten(1, "path")),
    ("safetensors.torch", "serialize_file", _rewritten(1, "filename")),
    ("safetensors.numpy", "serialize_file", _rewritten(1, "filename")),
    ("pyarrow.parquet", "ParquetWriter.__init__", _rewritten(1, "where")),
    ("h5py", "File.__init__", _opened_by_h5py),
)


def _wrap(hear: Callable[[Changes], object], dotted: str, changes: Callable[..., Changes], module: object) -> None:
    *owners, name = dotted.split(".")
    try:
        owner = functools.reduce(getattr, owners, module)
        original = getattr(owner, name)
    except AttributeError:  # in another version, or in the user's own module of that name
        return

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        audit.unheard(hear, changes(*args, **kwargs))
        return original(*args, **kwargs)

    setattr(owner, name, guarded)
