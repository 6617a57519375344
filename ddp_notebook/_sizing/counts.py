"""Finds where the user's code asks for a count: `step % 1000 == 0` is a period, and `epoch >= 5` a threshold."""

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from ddp_notebook._code import syntax
from ddp_notebook._sizing.steering import Variable

_EXITS = ("exit", "_exit", "quit")


class Period(NamedTuple):
    """`dividend % divisor == remainder`, where the dividend is the counter with something added."""

    counter: Variable
    dividend: ast.expr
    divisor: ast.expr
    remainder: ast.expr


class Threshold(NamedTuple):
    """One `side` of the comparison is the counter with something added."""

    counter: Variable
    side: ast.expr
    comparison: ast.Compare

    @property
    def lasts(self) -> bool:
        """Unlike `step == 1000`, which holds once."""
        return isinstance(self.comparison.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)


class Condition(NamedTuple):
    """The test of an `if`, or a value that is assigned or returned."""

    whole: ast.expr
    periods: tuple[Period, ...]
    thresholds: tuple[Threshold, ...]


@functools.cache
def conditions(file: str) -> dict[int, Condition]:
    """By their first lines. A threshold at which the code gives up or ends begins no stage, and is left out."""
    found = {}
    for node in ast.walk(syntax.parse(file)):
        match node:
            case ast.If(test=whole) | ast.Assign(value=whole) | ast.Return(value=ast.expr() as whole):
                parts = list(_parts(whole, is_a_test=isinstance(node, ast.If)))
                periods = tuple(period for part in parts for period in _period(*part))
                thresholds = tuple(threshold for part, _ in parts for threshold in _thresholds(part))
                if periods or (thresholds and isinstance(node, ast.If) and not any(map(_leaves, ast.walk(node)))):
                    found[whole.lineno] = Condition(whole, periods, thresholds)
    return found


def name_of(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def stored_in(node: ast.AST) -> set[str]:
    return {name_of(each) for each in ast.walk(node) if isinstance(each, Variable) and isinstance(each.ctx, ast.Store)}


def sums_in(loop: ast.AST, counters: set[str]) -> set[str]:
    """The variables that it sets to a sum with a counter, as in `step = epoch * len(loader) + i`."""
    found = set()
    for node in ast.walk(loop):
        match node:
            case ast.Assign([ast.Name(name)], ast.BinOp(left, ast.Add(), right)):
                found |= {name} if {name_of(left), name_of(right)} & counters else set()
    return found


def has_calls(*nodes: ast.expr) -> bool:
    return any(isinstance(each, ast.Call | ast.NamedExpr) for node in nodes for each in ast.walk(node))


def _parts(node: ast.expr, *, is_a_test: bool) -> Iterator[tuple[ast.expr, bool]]:
    match node:
        case ast.BoolOp(values=parts):
            yield from (each for part in parts for each in _parts(part, is_a_test=is_a_test))
        case ast.UnaryOp(ast.Not(), part):
            yield from _parts(part, is_a_test=True)
        case _ if not has_calls(node):
            yield node, is_a_test


def _period(node: ast.expr, is_a_test: bool) -> Iterator[Period]:
    remainder: ast.expr = ast.copy_location(ast.Constant(0), node)
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
        remainder, node, is_a_test = node.comparators[0], node.left, True
    match node:
        case ast.BinOp(dividend, ast.Mod(), divisor) if is_a_test and (counter := _counter(dividend)):
            yield Period(counter, dividend, divisor, remainder)


def _thresholds(node: ast.expr) -> Iterator[Threshold]:
    if isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot):
        sides = (node.left, *node.comparators)
        yield from (Threshold(counter, side, node) for side in sides if (counter := _counter(side)))


def _counter(node: ast.expr) -> Variable | None:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        node = node.left
    return node if isinstance(node, Variable) else None


def _leaves(node: ast.AST) -> bool:
    is_an_exit = isinstance(node, ast.Call) and name_of(node.func) in _EXITS
    return is_an_exit or isinstance(node, ast.Break | ast.Return | ast.Raise)
