"""Sends a process's writes to a scratch folder, so that its code sees success and no real file changes."""

import builtins
import contextlib
import errno
import io
import os
from collections.abc import Callable
from typing import Any

from ddp_notebook._files import descriptors
from ddp_notebook._internals import seccomp

_STAND_INS: dict[int, tuple[Any, Any]] = {}


def is_redirection(obj: object) -> bool:
    """Whether `obj` is a function of ours that stands in for a built-in one, or that built-in one."""
    return any(obj is function for pair in _STAND_INS.values() for function in pair)


class Overlay:
    """A path that is written to gets a twin under the scratch folder, which later calls use."""

    def __init__(self, scratch: str) -> None:
        self._scratch = os.path.join(os.path.abspath(scratch), "")
        self._twins: dict[str, str] = {}
        self._open, self._mkdir, self._stat = io.open, os.mkdir, os.stat

    def install(self, *, makes_folders: bool = False) -> None:
        """Where a guard takes them back, it `makes_folders` for real, so that native code can write in them."""
        self._replace(builtins, "open", self._opener(io.open, lambda mode="r", *_, **__: bool(set(mode) & set("wax+"))))
        self._replace(os, "open", self._opener(os.open, lambda flags, *_, **__: bool(flags & seccomp.WRITING)))
        for name in ("truncate", "chmod", "utime", *([] if makes_folders else ["mkdir"])):
            self._replace(os, name, self._opener(getattr(os, name), lambda *_, **__: True))
        self._replace(os, "stat", self._opener(os.stat, lambda *_, **__: False))
        for name in ("remove", "unlink", "rmdir"):
            self._replace(os, name, self._remover(getattr(os, name)))
        for name in ("rename", "replace"):
            self._replace(os, name, self._mover(getattr(os, name)))
        self._replace(io, "open", builtins.open)

    def _replace(self, module: Any, name: str, function: Any) -> None:
        _STAND_INS[id(function)] = function, getattr(module, name)
        setattr(module, name, function)

    def _opener(self, real: Callable[..., Any], writes: Callable[..., bool]) -> Callable[..., Any]:
        def redirected(*arguments: Any, **keywords: Any) -> Any:
            if not arguments:
                first = next((keywords.pop(key) for key in ("file", "path") if key in keywords), None)
                arguments = (first,)
            path, *rest = arguments
            if keywords.get("dir_fd") is None:
                path = self._route(path, writes(*rest, **keywords))
            return real(path, *rest, **keywords)

        return redirected

    def _remover(self, real: Callable[..., None]) -> Callable[..., None]:
        def remove(path: Any, *, dir_fd: int | None = None) -> None:
            if dir_fd is None:
                target = self._route(path, False)
                if os.fsdecode(target).startswith(self._scratch):
                    real(target)
                else:
                    os.lstat(target)  # a missing file is still an error

        return remove

    def _mover(self, real: Callable[..., None]) -> Callable[..., None]:
        return lambda src, dst, **_: real(self._route(src, True), self._route(dst, True))

    def _route(self, path: Any, writing: bool) -> Any:
        if not isinstance(path, (str, bytes, os.PathLike)) or not (writing or self._twins):
            return path
        full = os.path.abspath(os.fsdecode(path))
        if full in self._twins:
            return self._twins[full]
        if not writing or full.startswith((self._scratch, "/dev/", "/proc/")):
            return path
        folder = os.path.dirname(full)
        if folder not in self._twins:
            if not os.path.isdir(folder):
                return path  # fails as it really would
            if not os.access(full if os.path.exists(full) else folder, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        twin = f"{self._scratch}{os.getpid()}-{len(self._twins)}-{os.path.basename(full)[-100:]}"
        if os.path.isdir(full):
            with contextlib.suppress(FileExistsError):
                self._mkdir(twin + ".folder")
            return twin + ".folder"  # not remembered, so that the real folder's contents stay visible
        if os.path.isfile(full):
            with self._open(full, "rb") as source, self._open(twin, "wb") as copy:
                copy.write(source.read(descriptors.COPY_LIMIT))
                copy.truncate(self._stat(full).st_size)
        self._twins[full] = twin
        return twin
