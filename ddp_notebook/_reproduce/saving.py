"""Writes a reproduction's files, and replaces none that an earlier reproduction did not write."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ddp_notebook._errors import WrongCall
from ddp_notebook._reproduce import documents, released


def require_room(folder: Path, names: Iterable[str]) -> None:
    exported = _exported(folder)
    if taken := sorted(name for name in names if os.path.lexists(folder / name) and name not in exported):
        raise WrongCall(
            f"Nothing was written: {folder} holds {', '.join(taken)}, which an earlier reproduction did not write, "
            "or which you have changed since. Name another folder, or move that out of the way."
        )


def save(folder: Path, files: Mapping[str, str]) -> None:
    require_room(folder, files)
    try:
        for name in _exported(folder) - files.keys():
            (folder / name).unlink()
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise WrongCall(f"Cannot write into {folder}: {error.strerror}. Name a folder that you can write.") from error


def _exported(folder: Path) -> set[str]:
    """The files that an earlier reproduction wrote, and that are still as it left them."""
    try:
        notebook = json.loads(_read(folder / documents.NOTEBOOK))
        _ = notebook["metadata"]["reproduction"]["version"]
        cells = ["".join(cell["source"]) for cell in notebook["cells"]]
        digests = notebook["metadata"].get(documents.DIGESTS)
        digests = dict(digests or released.digests(notebook, cells, lambda name: _read(folder / name)))
    except (ValueError, LookupError, TypeError):
        return set()
    paths = {name: folder / name for name in digests}
    return {
        name
        for name, path in paths.items()
        if path.is_file()
        and path.resolve().is_relative_to(folder.resolve())
        and digests[name] == documents.digest(*(cells if name == documents.NOTEBOOK else [_read(path)]))
    }


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""
