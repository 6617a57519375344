"""Brings forward what the training does every so many steps, as under `if step % 1000 == 0`."""

import ast
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from ddp_notebook._code import syntax
from ddp_notebook._sizing import steering
from ddp_notebook._sizing.steering import Loop, Substitution, Variable, name_of


class Period(NamedTuple):
    """`dividend % divisor == remainder`, where the dividend is the counter after sums and whole divisions."""

    counter: Variable
    dividend: ast.expr
    divisor: ast.expr
    remainder: ast.expr
    within: ast.expr
    scales: tuple[ast.expr, ...]  # by which the counter is divided


class Periods:
    def __init__(self, loops: Iterable[Loop], files: Iterable[str], reach: Callable[[str, int], float]) -> None:
        """A counter is what the training's loops set, or their files add to. So `rank % 8` is no period."""
        self._loops, self._reach = set(loops), reach
        added = (node for file in files for node in ast.walk(syntax.parse(file)) if isinstance(node, ast.AugAssign))
        self._counters = {name for each in (*self._loops, *added) for name in _stored(each)}
        self._done: set[Period] = set()

    def begin_again(self) -> None:
        self._done.clear()

    def make_due(self, frame: FrameType) -> Substitution | None:
        """Each is made due once, on the line that the frame is about to run."""
        file = frame.f_code.co_filename
        for period in _periods(file).get(frame.f_lineno, ()):
            name = name_of(period.counter)
            if name not in self._counters or period in self._done:
                continue
            others = (node for node in syntax.around(file, frame.f_lineno) if node not in self._loops)
            if any(name in _stored(node) for node in others if isinstance(node, Loop)):  # as an evaluation's own `i`
                continue
            self._done.add(period)
            with contextlib.suppress(Exception):  # the user's properties run
                now, dividend, divisor, remainder = (steering.evaluate(frame, each) for each in period[:4])
                missing = (remainder - dividend) % divisor or divisor * (not now)  # code often makes an exception for 0
                scale = math.prod(steering.evaluate(frame, each) for each in period.scales)
                count = now + missing * scale
                count -= divisor * scale * (count > self._reach(name, now))  # the last time that it is due, if any
                if type(now) is type(count) is int and now != count > 0:
                    return steering.substitute(frame, period.counter, count, period.within)
        return None


@functools.cache
def _periods(file: str) -> dict[int, list[Period]]:
    """By the first line of the test or the value that they are part of."""
    found: dict[int, list[Period]] = {}
    for node in ast.walk(syntax.parse(file)):
        match node:
            case ast.If(test=whole) | ast.Assign(value=whole) | ast.Return(value=ast.expr() as whole):
                for period in _in(whole, whole, is_a_test=isinstance(node, ast.If)):
                    found.setdefault(whole.lineno, []).append(period)
    return found


def _in(node: ast.expr, whole: ast.expr, *, is_a_test: bool) -> Iterator[Period]:
    remainder: ast.expr = ast.copy_location(ast.Constant(0), node)
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
        remainder, node, is_a_test = node.comparators[0], node.left, True
    match node:
        case ast.BoolOp(values=parts):
            yield from (period for part in parts for period in _in(part, whole, is_a_test=is_a_test))
        case ast.UnaryOp(ast.Not(), part):
            yield from _in(part, whole, is_a_test=True)
        case ast.BinOp(dividend, ast.Mod(), divisor) if is_a_test:
            counter, scales = dividend, []
            while isinstance(counter, ast.BinOp) and isinstance(counter.op, ast.Add | ast.Sub | ast.FloorDiv):
                scales += [counter.right] * isinstance(counter.op, ast.FloorDiv)
                counter = counter.left
            has_calls = any(isinstance(each, ast.Call) for part in (node, remainder) for each in ast.walk(part))
            if isinstance(counter, Variable) and not has_calls:
                yield Period(counter, dividend, divisor, remainder, whole, tuple(scales))


def _stored(node: ast.AST) -> set[str]:
    return {name_of(each) for each in ast.walk(node) if isinstance(each, Variable) and isinstance(each.ctx, ast.Store)}
