"""An fsspec file system as the trial has left it. fsspec builds all its other methods on the few that are here."""

import contextlib
import datetime
import inspect
import io
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem

from ddp_notebook._remote.diversion import Diversion

_ABSENT = (FileNotFoundError, NotImplementedError)  # a file system that only takes uploads lists nothing


class FileView(AbstractFileSystem):  # type: ignore[misc]
    def __init__(self, real: Any, blocking: Callable[[], Any], diversion: Diversion) -> None:
        super().__init__()
        self._real, self._diversion = blocking, diversion
        self.protocol, self.root_marker = real.protocol, real.root_marker
        self._strip_protocol, self._parent = real._strip_protocol, real._parent
        self._root = f"{real.protocol if isinstance(real.protocol, str) else real.protocol[0]}://"
        self._host = host if isinstance(host := getattr(real, "host", None), str) else ""
        detail = inspect.signature(real.ls).parameters.get("detail")
        self._is_detailed = not detail or detail.default is not False

    def url(self, path: str) -> str:
        path = self._strip_protocol(path).rstrip("/")
        return path if "://" in path else self._root + "/".join(filter(None, (self._host, path.lstrip("/"))))

    def info(self, path: str, **kwargs: Any) -> Any:
        journal, url, name = self._diversion.journal, self.url(path), self._strip_protocol(path)
        if (copy := journal.get(url)) and copy.path:
            return {"name": name, "size": copy.size, "type": "file", "mtime": copy.time, "created": copy.time}
        if copy or (journal.touches(url) and any(journal.under(f"{url}/").values())):
            return {"name": name, "size": 0, "type": "directory"}
        if not journal.knows(url):
            with contextlib.suppress(NotImplementedError):
                return self._real().info(path, **kwargs)
        raise FileNotFoundError(path)

    def ls(self, path: str, detail: bool | None = None, **kwargs: Any) -> list[Any]:
        journal, url, folder = self._diversion.journal, self.url(path), self._strip_protocol(path)
        found = {}
        if journal.knows(url) and (info := self.info(path))["type"] == "file":
            found[url] = info
        else:
            try:
                found = {self.url(each["name"]): each for each in self._real().ls(path, detail=True, **kwargs)}
            except _ABSENT:
                self.info(path)
        inside = url if url == self._root else f"{url}/"
        for child in {rest.partition("/")[0] for rest in journal.under(inside)} - {""}:
            try:
                found[inside + child] = self.info(f"{folder.rstrip('/')}/{child}" if folder else child)
            except FileNotFoundError:
                found.pop(inside + child, None)
        listed = [found[key] for key in sorted(found)]
        return listed if (self._is_detailed if detail is None else detail) else [each["name"] for each in listed]

    def modified(self, path: str) -> Any:
        if copy := self._diversion.journal.get(self.url(path)):
            return datetime.datetime.fromtimestamp(copy.time, datetime.timezone.utc)
        self.info(path)
        return self._real().modified(path)

    created = modified

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> Any:
        journal, url = self._diversion.journal, self.url(path)
        if mode == "rb" and journal.knows(url):
            if not (copy := journal.get(url)) or not copy.path:
                raise FileNotFoundError(path)
            return _CopyFile(Path(copy.path), mode, path)
        if mode == "rb" or not self._diverts(path, replaces="x" not in mode):
            return self._real()._open(path, mode=mode, **kwargs)
        if "x" in mode and self.exists(path):
            raise FileExistsError(path)
        file = journal.new_file(url)
        if "r" in mode or ("a" in mode and self.isfile(path)):
            with self.open(path) as earlier, file.open("wb") as start:
                shutil.copyfileobj(earlier, start)
        return _CopyFile(file, mode, path, lambda: journal.put(url, file))

    def pipe_file(self, path: str, value: bytes, **kwargs: Any) -> Any:
        """What is sent goes the real one's own way, which need not be through a file."""
        write = super().pipe_file if self._diverts(path) else self._real().pipe_file
        return write(path, value, **kwargs)

    def put_file(self, lpath: str, rpath: str, **kwargs: Any) -> Any:
        is_diverted = self._diversion.is_on if os.path.isdir(lpath) else self._diverts(rpath)
        return (super().put_file if is_diverted else self._real().put_file)(lpath, rpath, **kwargs)

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        if self.isdir(path1):
            self.mkdir(path2)
        elif not self._diverts(path2):
            self._real().cp_file(path1, path2, **kwargs)
        else:
            with self.open(path1) as source, self.open(path2, "wb") as target:
                shutil.copyfileobj(source, target)

    def mv_file(self, path1: str, path2: str) -> None:
        self.mv(path1, path2)

    def mv(self, path1: Any, path2: Any, recursive: bool = False, **kwargs: Any) -> None:
        sources = self.expand_path(path1, recursive=True)
        targets = [path2] if isinstance(path2, str) else path2
        if any([self._diverts(path) for path in (*sources, *targets)]):  # noqa: C419  (each is recorded)
            super().mv(path1, path2, recursive=recursive or (isinstance(path1, str) and self.isdir(path1)))
        else:
            self._real().mv(path1, path2, **({"recursive": True} if recursive else {}), **kwargs)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        paths = self.expand_path(path, recursive=recursive, maxdepth=maxdepth)
        if any([self._diverts(each) for each in paths]):  # noqa: C419  (each is recorded)
            for each in paths:
                self._diversion.journal.remove(self.url(each))
        else:
            self._real().rm(path, recursive=recursive, **({"maxdepth": maxdepth} if maxdepth else {}))

    def rm_file(self, path: str, **kwargs: Any) -> None:
        if self._diverts(path):
            self._diversion.journal.remove(self.url(path))
        else:
            self._real().rm_file(path, **kwargs)

    def rmdir(self, path: str) -> None:
        if not self._diverts(path):
            self._real().rmdir(path)
        elif self.ls(path):
            raise OSError(f"{path} is not empty")
        else:
            self._diversion.journal.remove(self.url(path))

    def mkdir(self, path: str, *args: Any, **kwargs: Any) -> None:
        self._make_folder("mkdir", path, *args, **kwargs)

    def makedirs(self, path: str, *args: Any, **kwargs: Any) -> None:
        self._make_folder("makedirs", path, *args, **kwargs)

    def _make_folder(self, method: str, path: str, *args: Any, **kwargs: Any) -> None:
        if self._diversion.is_on:
            self._diversion.journal.put(self.url(path))
        else:
            getattr(self._real(), method)(path, *args, **kwargs)

    def _diverts(self, path: str, *, replaces: bool = True) -> bool:
        url = self.url(path)
        replaces = replaces and self._diversion.must_look_at(url) and self._real().isfile(path)
        return self._diversion.diverts(url, replaces=replaces)


class _CopyFile(io.BufferedRandom):
    """Others see what was written once it is closed, as with an upload."""

    def __init__(self, file: Path, mode: str, path: str, on_close: Callable[[], None] = lambda: None) -> None:
        super().__init__(io.FileIO(file, mode.replace("+", "") + "+"))
        self.path, self.size, self._on_close = path, file.stat().st_size, on_close

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._on_close()

    def commit(self) -> None:
        self.close()

    def discard(self) -> None:
        super().close()
