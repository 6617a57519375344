"""The statements that this kernel has run, as plain Python."""

import ast
import re
import sys
import textwrap
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ddp_notebook._code import sources

_WRAPPING_MAGICS = ("time", "capture", "prun")  # they run their Python in the notebook's namespace
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_failed_at: dict[int, int] = {}  # by cell, the line of the statement that raised


@dataclass(frozen=True, eq=False)
class Statement:
    cell: int
    text: str
    node: ast.stmt
    dropped: tuple[str, ...] = ()  # the shell escapes and magics that were taken out of it


def note_failures(shell: Any) -> None:
    """Before version 9, IPython keeps no record of which cells raised."""
    if _note_failure not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _note_failure)


def statements(shell: Any, last_cell: int) -> list[Statement]:
    """What ran to its end, in order, up to and including `last_cell`."""
    found: list[Statement] = []
    for cell, source in enumerate(shell.history_manager.input_hist_parsed[: last_cell + 1]):
        stop = _failed_line(shell, cell) if cell < last_cell else sys.maxsize
        found += parse(shell, source, cell, stop)
    return found


def parse(shell: Any, source: str, cell: int, stop: int = sys.maxsize) -> Iterator[Statement]:
    """`source` has had its magics turned into calls. Statements that reach line `stop` are left out."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):  # then none of it ran
        return
    for node in body:
        if (node.end_lineno or 0) >= stop:
            return
        name, *arguments = magic(node.value) or [""] if isinstance(node, ast.Expr) else [""]
        if name in _WRAPPING_MAGICS:
            yield from parse(shell, shell.transform_cell(arguments[-1]), cell)
        elif name in ("env", "set_env") and (setting := re.fullmatch(r"(\w+)[= ](.*)", arguments[0])):
            yield from parse(shell, f"import os\nos.environ[{setting[1]!r}] = {setting[2].strip()!r}", cell)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                single = (
                    ast.Import([alias])
                    if isinstance(node, ast.Import)
                    else ast.ImportFrom(node.module, [alias], node.level)
                )
                yield Statement(cell, ast.unparse(single), single)
        else:
            yield _without_escapes(Statement(cell, _text(source, node), node))


def magic(node: ast.AST) -> list[str] | None:
    """For a call that IPython wrote, the magic's name and arguments. A shell escape's name is `!`."""
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Call(func=ast.Name(id="get_ipython")), attr=method), args=args):
            words = [str(word.value) if isinstance(word, ast.Constant) else "" for word in args]
            if method in ("system", "getoutput", "system_raw"):
                return ["!", *words]
            return words if method in ("run_line_magic", "run_cell_magic") and len(words) > 1 else None
    return None


def _without_escapes(statement: Statement) -> Statement:
    dropped: list[str] = []

    class Drop(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            if (words := magic(node)) is None:
                return self.generic_visit(node)
            dropped.append(f"!{words[-1]}" if words[0] == "!" else f"%{words[0]} {words[1]}".strip())
            return ast.Constant(None)

    if "get_ipython" not in statement.text:
        return statement
    node = Drop().visit(ast.parse(statement.text).body[0])
    return Statement(statement.cell, ast.unparse(node), node, tuple(dropped)) if dropped else statement


def _text(source: str, node: ast.stmt) -> str:
    """As it was typed, with its decorators and inner comments."""
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    decorators = source.split("\n")[first - 1 : node.lineno - 1]
    return textwrap.dedent("".join(f"{line}\n" for line in decorators)) + (ast.get_source_segment(source, node) or "")


def _note_failure(result: Any) -> None:
    if result is None or result.success or result.execution_count is None:
        return
    steps = traceback.walk_tb(result.error_in_exec and result.error_in_exec.__traceback__)
    in_cells = (line for frame, line in steps if sources.cell_name(frame.f_code.co_filename))
    _failed_at[result.execution_count] = next(in_cells, 0)


def _failed_line(shell: Any, cell: int) -> int:
    if cell in _failed_at:
        return _failed_at[cell]
    recorded = getattr(shell.history_manager, "exceptions", {}).get(cell)
    if recorded is None:
        return sys.maxsize
    lines = re.findall(rf"In\[{cell}\], line (\d+)\n", COLOUR.sub("", "\n".join(recorded.get("traceback", ()))))
    return int(lines[0]) if lines else 0
