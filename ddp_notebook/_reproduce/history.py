"""The statements that this kernel has run, as plain Python."""

import ast
import builtins
import itertools
import re
import sys
import textwrap
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ddp_notebook._code import sources, syntax

_WRAPPING_MAGICS = ("time", "capture", "prun")  # they run their Python in the notebook's namespace
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TOLERATED = "try:\n{}\nexcept Exception:  # It raised in the notebook too, after it had changed something.\n    pass"


@dataclass(frozen=True)
class CellFailure:
    """Where a cell's run ended."""

    line: int = sys.maxsize
    error: str = ""  # the name of its class
    is_in_a_call: bool = False

    def counts(self, node: ast.stmt) -> bool:
        """Whether the statement may have changed something, and would raise again by itself."""
        if self.error in ("", "KeyboardInterrupt", "SystemExit") or not node.lineno <= self.line:
            return False
        return isinstance(node, (ast.For, ast.While, ast.With, ast.If, ast.Try)) or (
            self.is_in_a_call and not isinstance(node, (ast.Import, ast.ImportFrom, ast.ClassDef, ast.FunctionDef))
        )


_NO_FAILURE = CellFailure()
_failures: dict[int, CellFailure] = {}  # by cell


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


def given_names(shell: Any) -> set[str]:
    """What every kernel starts with, as IPython's own `open`, while the name still means that. Not `Out` or `_`."""
    given = shell.user_ns_hidden.items() if shell else ()  # which also holds what the user's startup files define
    unchanged = {name for name, value in given if shell.user_ns.get(name) is value}
    return unchanged & {*vars(builtins), "exit", "quit", "get_ipython"} - {"_"}


def statements(shell: Any, last_cell: int) -> list[Statement]:
    """What ran, in order, up to and including `last_cell`."""
    found: list[Statement] = []
    for cell, source in enumerate(shell.history_manager.input_hist_parsed[: last_cell + 1]):
        found += parse(shell, source, cell, _failure(shell, cell) if cell < last_cell else _NO_FAILURE)
    return found


def parse(shell: Any, source: str, cell: int, failure: CellFailure = _NO_FAILURE) -> Iterator[Statement]:
    """`source` has had its magics turned into calls. The statement that raised is the last."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):  # then none of it ran
        return
    for node in body:
        name, *arguments = magic(node.value) or [""] if isinstance(node, ast.Expr) else [""]
        if (node.end_lineno or 0) >= failure.line:
            if failure.counts(node) and name in ("", *_WRAPPING_MAGICS):
                ran = shell.transform_cell(arguments[-1]) if name else _text(source, node)
                yield from _tolerated(list(parse(shell, ran, cell)))
            return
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


def _tolerated(ran: list[Statement]) -> Iterator[Statement]:
    if ran:
        # Indenting the text would change its multi-line strings.
        body = ast.unparse(ast.If(ast.Constant(1), [each.node for each in ran], [])).partition("\n")[2]
        text = _TOLERATED.format(body)
        yield Statement(ran[0].cell, text, ast.parse(text).body[0], tuple(e for each in ran for e in each.dropped))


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
    decorators = source.split("\n")[syntax.first_line(node) - 1 : node.lineno - 1]
    return textwrap.dedent("".join(f"{line}\n" for line in decorators)) + (ast.get_source_segment(source, node) or "")


def _note_failure(result: Any) -> None:
    if result is None or result.success or result.execution_count is None:
        return
    error = result.error_in_exec
    steps = traceback.walk_tb(error and error.__traceback__)
    inside = list(itertools.dropwhile(lambda step: not sources.cell_name(step[0].f_code.co_filename), steps))
    failure = CellFailure(inside[0][1], type(error).__name__, len(inside) > 1) if inside else CellFailure(0)
    _failures[result.execution_count] = failure


def _failure(shell: Any, cell: int) -> CellFailure:
    if cell in _failures:
        return _failures[cell]
    recorded = getattr(shell.history_manager, "exceptions", {}).get(cell)
    if recorded is None:
        return _NO_FAILURE
    shown = COLOUR.sub("", "\n".join(recorded.get("traceback", ())))
    lines = re.findall(rf"In\[{cell}\], line (\d+)\n", shown)
    frames = len(re.findall(r"^-+> *\d+", shown, re.MULTILINE))
    return CellFailure(int(lines[0]), recorded.get("ename", ""), frames > 1) if lines else CellFailure(0)
