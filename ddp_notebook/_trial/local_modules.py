"""The user's own modules as text, for machines that share no file system with the notebook."""

import contextlib
import os
import sys
import tokenize
from collections.abc import Iterator
from pathlib import Path

from ddp_notebook._code import sources

MAX_BYTES = 16 * 2**20


def collect(folder: str) -> dict[str, tuple[str, str]]:
    """By name, the file and text of what is imported here, then of the modules and packages in `folder`."""
    modules: dict[str, tuple[str, str]] = {}
    room = MAX_BYTES
    for name, file in (*_imported(), *_in_folder(Path(folder), "")):
        with contextlib.suppress(OSError, SyntaxError, UnicodeError):
            if name not in modules and os.path.getsize(file) <= room:
                with tokenize.open(file) as source:
                    modules[name] = file, source.read()
                room -= len(modules[name][1])
    for name in list(modules):  # a folder with no __init__.py is a package too
        while (name := name.rpartition(".")[0]) and name not in modules:
            modules[name] = os.path.join(*name.split("."), "__init__.py"), ""
    return modules


def _imported() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file) and _is_shipped(name, file):
            yield name, file
            if "." not in name and file.endswith("__init__.py"):
                yield from _in_folder(Path(file).parent, f"{name}.")


def _in_folder(folder: Path, prefix: str) -> Iterator[tuple[str, str]]:
    for entry in sorted(folder.iterdir()) if os.access(folder, os.R_OK) else ():
        name = prefix + entry.stem
        if entry.stem.isidentifier() and entry.stem != "__init__":
            if _is_shipped(name, str(entry)):
                yield name, str(entry)
            elif not entry.is_symlink() and _is_shipped(name, init := str(entry / "__init__.py")):
                yield name, init
                yield from _in_folder(entry, f"{name}.")


def _is_shipped(name: str, file: str) -> bool:
    return file.endswith(".py") and not name.startswith("__m") and sources.is_users(file) and os.path.isfile(file)
