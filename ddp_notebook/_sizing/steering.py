"""How a tracer steers one frame: by a jump, as pdb does, or by a value that a variable has for one statement."""

import ast
import ctypes
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from ddp_notebook._code import syntax

Loop = ast.For | ast.While
Variable = ast.Name | ast.Attribute | ast.Subscript
_MISSING = object()


class Substitution(NamedTuple):
    lines: range  # for which it lasts
    undo: Callable[[], None]


class Exits(NamedTuple):
    following: int | None  # the line that would run after a loop, if its own block has one
    beyond: int | None  # the line after the loops around it


class Exhausted:
    """Whatever is done to it gives itself, which is empty. So a loop over `range(n)` ends, if it stands for `range`."""

    def __init__(self, truth: bool) -> None:
        self._truth = truth

    def __bool__(self) -> bool:
        return self._truth

    def __iter__(self) -> Iterator[object]:
        return iter(())

    def _itself(self, *args: object, **kwargs: object) -> "Exhausted":
        return self

    __call__ = __getattr__ = __getitem__ = __lt__ = __le__ = __gt__ = __ge__ = __add__ = __mul__ = _itself


def loops_around(frame: FrameType) -> dict[Loop, Exits]:
    """Outermost first."""
    found: dict[Loop, Exits] = {}
    file, following, beyond = frame.f_code.co_filename, None, None
    for outer, node in itertools.pairwise([syntax.parse(file), *syntax.around(file, frame.f_lineno)]):
        if not isinstance(outer, ast.If | Loop):  # no jump may leave a function, or skip a block's cleanup
            following = beyond = None
        elif isinstance(outer, Loop):
            following, beyond = None, following or beyond
        following = _next_line(outer, node) or following
        if isinstance(node, Loop):
            found[node] = Exits(following, beyond)
    return found


def leave(frame: FrameType, loop: Loop, exits: Exits) -> Substitution | bool:
    """When the frame has come back to the loop's head. False for one that has no way out."""
    return _leave_alone(frame, loop, exits.following) or bool(exits.beyond and _jump(frame, exits.beyond))


def _leave_alone(frame: FrameType, loop: Loop, following: int | None) -> Substitution | bool:
    head = loop.iter if isinstance(loop, ast.For) else loop.test
    if isinstance(head, ast.Constant):
        exits = [node.lineno for node in _own_statements(loop) if isinstance(node, ast.Break)]
        return bool(exits) and _jump(frame, following or exits[0])
    if following:
        return _jump(frame, following)
    if (root := _root(head)) is None or (isinstance(loop, ast.For) and not restart(frame, loop)):
        return False
    return substitute(frame, root, Exhausted(isinstance(head, ast.UnaryOp)), head)


def restart(frame: FrameType, loop: ast.For) -> bool:
    """When the frame has come back to the loop's head. What it goes over is evaluated again."""
    return _jump(frame, loop.iter.lineno)


def substitute(frame: FrameType, variable: Variable, value: object, within: ast.expr | ast.stmt) -> Substitution:
    if not isinstance(variable, ast.Name):
        before = evaluate(frame, variable)
    else:
        before = _namespace(frame, variable.id).get(variable.id, _MISSING)
    put(frame, variable, value)
    return Substitution(
        range(within.lineno, (within.end_lineno or 0) + 1), functools.partial(put, frame, variable, before)
    )


def evaluate(frame: FrameType, expression: ast.expr) -> Any:
    return eval(compile(ast.Expression(expression), "<estimate>", "eval"), frame.f_globals, dict(frame.f_locals))


def put(frame: FrameType, variable: Variable, value: object) -> None:
    if isinstance(variable, ast.Attribute):
        setattr(evaluate(frame, variable.value), variable.attr, value)
    elif isinstance(variable, ast.Subscript):
        evaluate(frame, variable.value)[evaluate(frame, variable.slice)] = value
    elif value is _MISSING:
        del frame.f_globals[variable.id]
    else:
        _namespace(frame, variable.id)[variable.id] = value
        if sys.version_info < (3, 13):  # where `f_locals` is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def name_of(node: ast.AST) -> str:
    """Of a variable, an attribute or a key."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return ""


def _namespace(frame: FrameType, name: str) -> dict[str, Any]:
    return own if name in (own := frame.f_locals) else frame.f_globals


def _jump(frame: FrameType, line: int) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # from Python 3.12, of locals that are not bound yet
            frame.f_lineno = line  # type: ignore[misc]
    except ValueError:  # Python refuses some jumps
        return False
    return True


def _root(node: ast.expr) -> ast.Name | None:
    """The variable that an expression starts with."""
    match node:
        case ast.Call(start) | ast.Attribute(start) | ast.Subscript(start) | ast.UnaryOp(ast.Not(), start):
            return _root(start)
        case ast.Compare(start, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()]) | ast.BoolOp(ast.And(), [start, *_]):
            return _root(start)
        case ast.BinOp(start, ast.Add() | ast.Mult()):
            return _root(start)
    return node if isinstance(node, ast.Name) else None


def _own_statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and not isinstance(child, Loop | ast.FunctionDef):
            yield child
            yield from _own_statements(child)


def _next_line(outer: ast.AST, node: ast.AST) -> int | None:
    blocks = (block for _, block in ast.iter_fields(outer) if isinstance(block, list) and node in block)
    return next((after.lineno for block in blocks for after in block[block.index(node) + 1 :]), None)
