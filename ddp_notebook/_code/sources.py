"""Turns a code object's file name into what the user calls it, and tells their code from libraries'."""

import linecache
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from typing import Any

from ddp_notebook._findings import Location

MAIN_MODULES = ("__main__", "__mp_main__")  # a spawned process knows its script by the second name
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# Read now: sysconfig imports a module on first use, and a rank asks `is_users` about every import.
_LIBRARIES = [
    os.path.join(folder, "")
    for folder in (*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")), site.getusersitepackages())
]
_NUMBERED_CELL = re.compile(r"<ipython-input-(\d+)-\w+>")
_KERNEL_CELL = re.compile(r".*[/\\](ipykernel_\d+[/\\]\d+|ipython-input-[\w-]+)\.py")  # the second is Colab's
_adopted: dict[str, str] = {}


def shell() -> Any:
    """The running IPython shell, or None. It never imports IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if hasattr(ipython, "get_ipython") and ipython else None


def cell_number() -> int | None:
    """That of the running cell. IPython's own `execution_count` is one ahead in some versions."""
    running = shell()
    return len(running.history_manager.input_hist_raw) - 1 if running else None


def cell_name(filename: str) -> str | None:
    """`In[7]` for the file name under which a cell was compiled; None for any other file."""
    if filename in _adopted:
        return _adopted[filename]
    if match := _NUMBERED_CELL.fullmatch(filename):
        return f"In[{match[1]}]"
    if not _KERNEL_CELL.fullmatch(filename):
        return None
    # ipykernel names a cell by a hash of its text, so its number has to be looked up in the history.
    running, text = shell(), "".join(linecache.getlines(filename)).strip()
    history = running.history_manager.input_hist_parsed if running else []
    return next((f"In[{n}]" for n in range(len(history) - 1, 0, -1) if history[n].strip() == text), "In[?]")


def export_cells(filenames: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The name and text of each cell among `filenames`, for `adopt_cells` in another process."""
    return {file: (name, "".join(linecache.getlines(file))) for file in filenames if (name := cell_name(file))}


def adopt_cells(cells: Mapping[str, tuple[str, str]]) -> None:
    for filename, (name, text) in cells.items():
        _adopted[filename] = name
        # With no modification time, linecache.checkcache leaves the entry alone.
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)


def adopted() -> list[str]:
    return list(_adopted)


def locate(filename: str, line: int, function: str = "") -> Location:
    return Location(cell_name(filename) or filename, line, linecache.getline(filename, line).strip(), function)


def locate_as_typed(filename: str, line: int, function: str = "") -> Location:
    """A cell's magic is compiled as a call, which is not what the user wrote."""
    found, running = locate(filename, line, function), shell()
    number = re.fullmatch(r"In\[(\d+)\]", found.file)
    if not (running and number and found.source.count("get_ipython().run_")):
        return found
    typed = running.history_manager.input_hist_raw[int(number[1])].lstrip("\n").splitlines()
    return Location(found.file, line, "".join(typed[line - 1 : line]).strip() or found.source, function)


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def is_users(filename: str) -> bool:
    """Whether the user can edit this file: a cell, or a module outside Python's and pip's folders."""
    if filename in _adopted or _NUMBERED_CELL.fullmatch(filename):
        return True
    if filename.startswith(("<", _PACKAGE, *_LIBRARIES)):
        return filename == "<stdin>"
    return "site-packages" not in filename and "dist-packages" not in filename
