"""A stand-in has the class and the attributes of an fsspec file system, and methods of its own that choose a way.

The real one stays as it was, so the files that it opens and its own calls to itself are not disturbed.
"""

import asyncio
import functools
import inspect
import os
import re
from collections.abc import Callable
from typing import Any

from fsspec import AbstractFileSystem

from ddp_notebook._remote.diversion import Diversion, guarded, only_reads
from ddp_notebook._remote.file_views import FileView

_READS = {
    *("cat", "cat_file", "cat_ranges", "checksum", "created", "disk_usage", "du", "exists", "expand_path", "find"),
    *("glob", "info", "isdir", "isfile", "lexists", "listdir", "ls", "modified", "size", "sizes", "stat", "tail"),
    *("tree", "ukey", "walk"),
}
_HARMLESS = {
    *("close", "connect", "encode_url", "getxattr", "invalidate_cache", "metadata", "set_session", "sign"),
    *("split_path", "to_dict", "to_json", "unstrip_protocol", "url"),
}
_ON_THE_STAND_IN = {"end_transaction", "get_mapper", "start_transaction"}
_REAL, _STAND_IN = "_ddp_notebook_real", "_ddp_notebook_stand_in"


def of(real: Any, diversion: Diversion) -> Any:
    if _REAL in vars(real):
        return real
    stand_in = object.__new__(type(real))
    vars(stand_in).update(vars(real) | {_REAL: real})
    vars(real)[_STAND_IN] = stand_in  # so that they are freed together, since either's `__del__` may hang up
    ways = _Ways(real, diversion)
    for name in dir(real):
        method = inspect.getattr_static(real, name)
        is_a_method = inspect.isfunction(method) or inspect.isfunction(vars(AbstractFileSystem).get(name))
        if not is_a_method or name in _ON_THE_STAND_IN or name.startswith("__"):
            continue
        if inspect.iscoroutinefunction(method):
            vars(stand_in)[name] = functools.partial(ways.call_async, name)
        elif name == "_open" or not name.startswith("_"):
            vars(stand_in)[name] = functools.partial(ways.call, name)
    return stand_in


class _Ways:
    def __init__(self, real: Any, diversion: Diversion) -> None:
        self._real, self._diversion = real, diversion
        self._view: FileView = type.__call__(FileView, real, self._blocking, diversion)  # past fsspec's cache

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with guarded():
            way = self._way(name, getattr(self._real, name), args, kwargs)
            return way() if way else getattr(self._real, name)(*args, **kwargs)

    async def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with guarded():
            real = getattr(self._real, name)
            if not (way := self._way("open" if name == "open_async" else name.removeprefix("_"), real, args, kwargs)):
                return await real(*args, **kwargs)
            answer = await asyncio.to_thread(way)
            return _AsyncFile(answer) if name == "open_async" else answer

    def _way(self, name: str, real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """None for the real method."""
        if name in _HARMLESS or self._diversion.policy.undoes == "never":
            return None
        subject = args[0] if args else kwargs.get("path", kwargs.get("rpath"))
        mode = (args[1] if len(args) > 1 else kwargs.get("mode", "rb")) if name in ("open", "_open") else "w"
        is_read = name in _READS or only_reads(name) or set(mode) <= set("rbt")
        if not hasattr(AbstractFileSystem, name) and not hasattr(FileView, name):
            url = self._view.url(subject if isinstance(subject, str) else "")
            return None if is_read or not self._diversion.diverts(url) else lambda: None
        if is_read and not self._has_changed(subject):
            return None
        return _translated(real, getattr(self._view, name), args, kwargs)

    def _has_changed(self, subject: object) -> bool:
        if isinstance(subject, (list, tuple, set)):
            return any(map(self._has_changed, subject))
        pattern = os.fspath(subject) if isinstance(subject, (str, os.PathLike)) else ""
        return self._diversion.journal.touches(re.sub(r"[^/]*[*?\[].*", "", self._view.url(pattern)))

    def _blocking(self) -> Any:
        """One that was made for the user's event loop cannot be waited for, so it gets a twin."""
        real = self._real
        if not getattr(real, "asynchronous", False):
            return real
        options = {key: value for key, value in real.storage_options.items() if key not in ("asynchronous", "loop")}
        return vars(type(real)(*real.storage_args, **options))[_REAL]


def _translated(real: Any, ours: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """A subclass may rename the required parameters, reorder the others, and add its own."""
    call, taken = inspect.signature(real).bind(*args, **kwargs), inspect.signature(ours).parameters
    kinds = {name: parameter.kind for name, parameter in call.signature.parameters.items()}
    if inspect.Parameter.VAR_POSITIONAL not in kinds.values():
        named = [name for name, kind in kinds.items() if kind != inspect.Parameter.VAR_KEYWORD]
        kwargs = dict(zip(named, args, strict=False)) | kwargs
        required = [each for each in taken.values() if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
        args = tuple(kwargs.pop(name) for name in named[: len(required)] if name in kwargs)
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in taken.values()):
        kwargs = {name: value for name, value in kwargs.items() if name in taken}
    return functools.partial(ours, *args, **kwargs)


class _AsyncFile:
    def __init__(self, file: Any) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._file, name)
        return functools.partial(asyncio.to_thread, found) if name in ("read", "write", "flush", "close") else found

    async def __aenter__(self) -> "_AsyncFile":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
