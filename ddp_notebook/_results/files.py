"""Undoing, as a result offers it."""

import warnings
from pathlib import Path

from ddp_notebook._errors import WrongCall
from ddp_notebook._files import nodes, undoing
from ddp_notebook._files.changes import Files


def undo(files: Files) -> Files:
    if not files:
        return files
    if not files._nodes:
        return undoing.undo(Path(files.folder))
    undone, _, silent = nodes.ask(files._nodes, "undo", Path(files.folder).name)
    if silent:
        prefixes = ", ".join(node.prefix for node in silent)
        raise WrongCall(f"No files were put back through {prefixes}: it cannot be reached, or {files.folder} is gone.")
    return undone


def undo_for_the_user(files: Files) -> None:
    if left := undo(files).left:
        warnings.warn(left_alone(left, files.folder), stacklevel=3)


def left_alone(left: tuple[str, ...], folder: str) -> str:
    named = ", ".join(left[:3]) + (f" and {len(left) - 3:,} more" if len(left) > 3 else "")
    return (
        f"Not put back: {named}.\nEither something else has changed that since the trial, or no earlier version could "
        f"be kept, as of a SQLite database. What was kept is in {folder}/before."
    )
