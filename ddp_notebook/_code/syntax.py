"""Questions about the statements around a line of the user's code."""

import ast
import functools
import linecache
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_GETTERS = ("get", "pop", "setdefault", "getattr")


def first_line(node: Any) -> int:
    """Of its decorators, if it has any."""
    return int(min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))))


def in_finally(filename: str, line: int) -> bool:
    return any(isinstance(node, ast.Try) and _holds(node.finalbody, line) for node in around(filename, line))


@functools.lru_cache(maxsize=4096)
def branches(filename: str, line: int) -> tuple[str, ...]:
    """The arms of `if` statements that hold the line, as `file:line:arm`."""
    return tuple(
        f"{filename}:{node.lineno}:{'else' if _holds(node.orelse, line) else 'then'}"
        for node in around(filename, line)
        if isinstance(node, ast.If)
    )


@functools.lru_cache(maxsize=4096)
def statement(filename: str, line: int) -> str:
    """The statement that holds the line, without its blocks, spelled the same however it is laid out."""
    holders = [node for node in around(filename, line) if isinstance(node, ast.stmt)]
    try:
        return ascii([ast.dump(part) for part in _heads(holders[-1])] if holders else linecache.getline(filename, line))
    except RecursionError:
        return ascii(linecache.getline(filename, line))


def references(filename: str, line: int) -> list[ast.expr]:
    """The names, attributes and items in the statement that holds the line, without its blocks, from left to right."""
    holders = [node for node in around(filename, line) if isinstance(node, ast.stmt)]
    nodes = (node for holder in holders[-1:] for part in _heads(holder) for node in ast.walk(part))
    found: list[ast.expr] = [node for node in nodes if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript))]
    return sorted(found, key=lambda node: (node.lineno, node.col_offset, node.end_col_offset))


@functools.lru_cache(maxsize=4096)
def loop_keys(filename: str, line: int) -> tuple[str, ...]:
    """The variables of the loop around the line that may name what the line works on.

    That is `name` in `for name, value in metrics.items()`, and in `for name in names: metrics[name]`. Only what
    flows into the line counts. A loop that calls backward trains, and ranks may rightly take its keys in any order.
    """
    holders = around(filename, line)
    loops = [node for node in holders if isinstance(node, (ast.For, ast.comprehension))]
    if not loops:
        return ()
    loop = loops[-1]
    scope = loop if isinstance(loop, ast.For) else holders[-2]
    inside = list(ast.walk(scope))
    if any(isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "backward" for node in inside):
        return ()
    if isinstance(loop, ast.For):
        own = _heads(holders[-1])
        assignments = [node for node in inside if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign))]
    else:
        own, assignments = [part for part in _heads(scope) if not isinstance(part, ast.comprehension)], []
    keys = [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
    related, used = list(own), _names(own)
    for _ in assignments:  # enough rounds for any chain of them
        related = [*own, *(node for node in assignments if _names([node]) & (used - set(keys)))]
        used |= _names(part for node in related[len(own) :] if _sets(node) & used for part in _heads(node))
    if len(keys) > 1 and used & set(keys):
        return tuple(keys)
    return tuple(key for key in keys if key in _names(_lookups(related)))


def is_last(filename: str, line: int) -> bool:
    """Whether the line ends its function or its script, with nothing left out by ending there."""
    holders = around(filename, line)
    is_function = bool(holders) and isinstance(holders[0], (ast.FunctionDef, ast.AsyncFunctionDef))
    outer: ast.AST = holders.pop(0) if is_function else parse(filename)
    for node in (node for node in holders if isinstance(node, ast.stmt)):
        blocks = [getattr(outer, name, []) for name in ("body", "orelse", "finalbody")]
        is_one_armed = isinstance(outer, ast.If) and not outer.orelse and "__name__" not in _names([outer.test])
        if is_one_armed or isinstance(outer, (ast.For, ast.While)) or not any(b and b[-1] is node for b in blocks):
            return False
        outer = node
    return True


def starts_processes(text: str) -> bool:
    """Whether a script may start ranks of its own."""
    try:
        calls = [node.func for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    except (SyntaxError, ValueError, RecursionError):
        return False
    called = {getattr(callee, "attr", None) or getattr(callee, "id", None) for callee in calls}
    return bool(called & {"spawn", "start_processes"}) or called >= {"Process", "init_process_group"}


def _heads(node: ast.AST) -> list[ast.AST]:
    return [child for child in ast.iter_child_nodes(node) if not isinstance(child, (ast.stmt, ast.excepthandler))]


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return {inner.id for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _sets(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store)}


def _lookups(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The expressions by which something is picked from a container."""
    for inner in (inner for node in nodes for inner in ast.walk(node)):
        if isinstance(inner, ast.Subscript):
            yield inner.slice
        elif isinstance(inner, ast.Call) and getattr(inner.func, "attr", getattr(inner.func, "id", "")) in _GETTERS:
            yield from inner.args


def assignment(filename: str, line: int, attribute: str) -> int | None:
    """The line on which the function that starts at `line` sets `self.attribute`."""
    for node in around(filename, line):
        if isinstance(node, ast.FunctionDef) and line <= node.lineno:
            for inner in ast.walk(node):
                if isinstance(inner, ast.Attribute) and isinstance(inner.ctx, ast.Store) and inner.attr == attribute:
                    return inner.lineno
    return None


def _holds(block: Sequence[ast.stmt], line: int) -> bool:
    return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or 0)


def around(filename: str, line: int) -> list[ast.AST]:
    """The statements that hold the line in its own function, outermost first; then a comprehension and its clause."""
    found: list[ast.AST] = []
    for node in ast.walk(parse(filename)):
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
def parse(filename: str) -> ast.Module:
    # A cell's first line may be the magic that ran it.
    lines = ["\n" if text.startswith("%%") else text for text in linecache.getlines(filename)]
    try:
        return ast.parse("".join(lines))
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def as_operand(name: str) -> str:
    """`name` in a form that `.attribute` can follow."""
    try:
        node = ast.parse(name.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return name
    tight = isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.List, ast.Dict, ast.Set))
    return name if tight else f"({name})"
