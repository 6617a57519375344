"""Questions about the statements around a line of the user's code."""

import ast
import functools
import linecache
from collections.abc import Sequence


def in_finally(filename: str, line: int) -> bool:
    return any(isinstance(node, ast.Try) and _holds(node.finalbody, line) for node in _around(filename, line))


@functools.lru_cache(maxsize=4096)
def branches(filename: str, line: int) -> tuple[str, ...]:
    """The arms of `if` statements that hold the line, as `file:line:arm`."""
    return tuple(
        f"{filename}:{node.lineno}:{'else' if _holds(node.orelse, line) else 'then'}"
        for node in _around(filename, line)
        if isinstance(node, ast.If)
    )


@functools.lru_cache(maxsize=4096)
def loop_key(filename: str, line: int) -> str:
    """The variable by which the loop around the line picks from a mapping; empty if there is none.

    That is `name` in `for name, value in metrics.items()`, and in `for name in names: metrics[name]`.
    A loop that trains is not one over metrics, and ranks may rightly take its keys in any order.
    """
    loops = [node for node in _around(filename, line) if isinstance(node, (ast.For, ast.comprehension))]
    if not loops:
        return ""
    loop = loops[-1]
    scope = loop if isinstance(loop, ast.For) else _around(filename, line)[-2]
    inside = list(ast.walk(scope))
    if any(isinstance(node, ast.Attribute) and node.attr in ("backward", "step") for node in inside):
        return ""
    if isinstance(loop.target, ast.Tuple) and ".items()" in ast.unparse(loop.iter):
        return ast.unparse(loop.target.elts[0])
    name = ast.unparse(loop.target)
    return name if any(isinstance(node, ast.Subscript) and ast.unparse(node.slice) == name for node in inside) else ""


def assignment(filename: str, line: int, attribute: str) -> int | None:
    """The line on which the function that starts at `line` sets `self.attribute`."""
    for node in _around(filename, line):
        if isinstance(node, ast.FunctionDef) and line <= node.lineno:
            for inner in ast.walk(node):
                if isinstance(inner, ast.Attribute) and isinstance(inner.ctx, ast.Store) and inner.attr == attribute:
                    return inner.lineno
    return None


def _holds(block: Sequence[ast.stmt], line: int) -> bool:
    return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or 0)


def _around(filename: str, line: int) -> list[ast.AST]:
    """The statements that hold the line in its own function, outermost first; then a comprehension and its clause."""
    found: list[ast.AST] = []
    for node in ast.walk(_parse(filename)):
        if not getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", 0) or 0):
            continue
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            found = [node]
        elif isinstance(node, (ast.ListComp, ast.DictComp, ast.GeneratorExp)):
            return [*found, node, node.generators[0]]
        elif isinstance(node, ast.stmt):
            found.append(node)
    return found


@functools.lru_cache(maxsize=32)
def _parse(filename: str) -> ast.Module:
    # A cell's first line may be the magic that ran it.
    lines = ["\n" if text.startswith("%%") else text for text in linecache.getlines(filename)]
    try:
        return ast.parse("".join(lines))
    except (SyntaxError, ValueError):
        return ast.Module([], [])
