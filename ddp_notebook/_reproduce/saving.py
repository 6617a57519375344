"""Writes a reproduction's files, and replaces none that an earlier reproduction did not write."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ddp_notebook._errors import WrongCall
from ddp_notebook._reproduce import documents

_BINDER = re.compile(r"channels:\n  - conda-forge\ndependencies:\n  - python=[\d.]+\n  - pytorch-cpu.*\n  - pip\n")
_PICTURE = re.compile(r"""<g id="n0" class="node""")  # running the notebook drops its copy of the picture


def require_room(folder: Path, names: Iterable[str]) -> None:
    exported = _exported(folder)
    if taken := sorted(name for name in names if os.path.lexists(folder / name) and name not in exported):
        raise WrongCall(
            f"Nothing was written: {folder} holds {', '.join(taken)}, which an earlier reproduction did not write, "
            "or which you have changed since. Name another folder."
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
    """The notebook holds a copy of the code beside it, so every release's folder can be told."""
    try:
        notebook = json.loads(_read(folder / documents.NOTEBOOK))
        _ = notebook["metadata"]["reproduction"]["version"]
        cells = ["".join(cell["source"]) for cell in notebook["cells"]]
    except (ValueError, LookupError, TypeError):
        return set()
    written = (re.fullmatch(r'(?s)%%writefile "?(.*?)"?\n(.*)', cell) for cell in cells)
    copies = {match[1]: match[2] for match in written if match}
    found = {documents.NOTEBOOK}
    for name, copy in copies.items():
        path = folder / name
        is_inside = path.is_file() and path.resolve().is_relative_to(folder.resolve())
        if is_inside and (_read(path).strip() or documents.EMPTY) == copy.strip():
            found.add(name)
    if _read(folder / documents.ISSUE).startswith("<!-- reproduction, version"):
        found.add(documents.ISSUE)
    if _PICTURE.search(_read(folder / documents.PICTURE)):
        found.add(documents.PICTURE)
    return found | {name for name in (documents.BINDER, documents.GISTS_BINDER) if _BINDER.match(_read(folder / name))}


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""
