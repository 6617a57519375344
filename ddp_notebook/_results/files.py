"""Undoing, as a result offers it."""

import warnings
from pathlib import Path

from ddp_notebook._errors import WrongCall
from ddp_notebook._files import nodes, stores
from ddp_notebook._files.changes import Files


def undo(files: Files) -> Files:
    if not files:
        return files
    if not files._nodes:
        return stores.undo(folder := Path(files.folder)).files(folder)
    report, silent = nodes.ask(files._nodes, "undo", Path(files.folder).name)
    if silent:
        prefixes = ", ".join(node.prefix for node in silent)
        raise WrongCall(f"No files were put back through {prefixes}: it cannot be reached, or {files.folder} is gone.")
    return report.files


def undo_for_the_user(files: Files) -> None:
    undone = undo(files)
    for message in (*([left_alone(undone.left, files.folder)] if undone.left else []), *map(in_doubt, undone.doubts)):
        warnings.warn(message, stacklevel=3)


def in_doubt(reason: str) -> str:
    return f"Some changes to files may not be known, and so not taken back: {reason}."


def left_alone(left: tuple[str, ...], folder: str) -> str:
    named = ", ".join(left[:3]) + (f" and {len(left) - 3:,} more" if len(left) > 3 else "")
    return (
        f"Not put back: {named}.\nAnother process has written that too, or no earlier version could be kept. "
        f"It is left as it is, and what was kept of it stays in {folder}/before until you free it."
    )
