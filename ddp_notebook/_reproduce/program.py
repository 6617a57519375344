"""A reproduction's code, and the pieces of it that every ending uses."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ddp_notebook._payload.targets import FILLED_IN, fill_in
from ddp_notebook._reproduce import snippets, surroundings
from ddp_notebook._reproduce.history import Statement
from ddp_notebook._reproduce.subject import Subject
from ddp_notebook._results.origin import Origin, Words


@dataclass(frozen=True)
class Program:
    """A reproduction's code: files to write, then cells to run. The last cell fails."""

    cells: tuple[str, ...]
    files: dict[str, str] = field(default_factory=dict)
    caveats: tuple[str, ...] = ()
    gpus: int = 0  # that it needs
    seconds: int = 0  # that its ranks are given


def call_of(origin: Origin, subject: Subject) -> tuple[dict[str, str], str]:
    """The files and the code that run a function, a cell or a script."""
    if origin.module:  # its files are among the user's modules
        return {}, snippets.MODULE.format(argv=[origin.module, *origin.argv])
    if origin.script:
        name = subject.folder + Path(origin.script).name
        run = snippets.SCRIPT.format(argv=[name, *origin.argv])
        beside = snippets.SCRIPTS_FOLDER.format(folder=subject.folder) if subject.folder else ""
        return {name: surroundings.read(Path(origin.script))}, beside + run
    if subject.cell:
        return {}, subject.cell
    names: Any = {name: name for name in FILLED_IN}
    args, kwargs = fill_in(origin.parameters, tuple(subject.args), subject.kwargs, names)
    callee = ast.unparse(ast.Call(ast.parse(subject.target, mode="eval").body, [], [])).removesuffix("()")
    return {}, f"{callee}({Words(callee, args, kwargs).arguments})"


def module_of(origin: Origin, subject: Subject) -> str:
    return subject.target + ".module" * origin.target.is_a(torch.nn.DataParallel)


def as_cells(kept: Sequence[Statement]) -> list[str]:
    """The statements, in the cells that they were typed in."""
    cells: dict[int, str] = {}
    was_block = False
    for statement in kept:
        is_block = isinstance(statement.node, (ast.FunctionDef, ast.ClassDef))
        gap = "\n\n\n" if is_block or was_block else "\n"
        cells[statement.cell] = (
            cells.get(statement.cell, f"# In[{statement.cell}]")
            + (gap if statement.cell in cells else "\n")
            + statement.text
        )
        was_block = is_block
    return list(cells.values())
