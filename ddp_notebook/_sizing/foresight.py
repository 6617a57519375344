"""Reads a training loop ahead, to learn at which counts it will do something new, as under `if epoch >= 5`.

It follows every branch, and the user's functions, with the values that the loop's frame has. So all ranks learn the
same. Nothing is called but properties and `len`, and only plain numbers are computed with.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ddp_notebook._code import frames, syntax
from ddp_notebook._sizing import linear
from ddp_notebook._sizing.linear import Binding, Linear
from ddp_notebook._sizing.steering import Loop, name_of

_UNKNOWN: Any = None
_MOST_CALLS, _DEEPEST, _LONGEST_TABLE = 2000, 5, 32
_UNREAD = (
    ast.FunctionDef,
    ast.ClassDef,
    ast.Assert,
    ast.Lambda,
    ast.ListComp,
    ast.SetComp,
    ast.DictComp,
    ast.GeneratorExp,
)
_TABLES = (list, tuple, dict)
_PASSING_ON = ("enumerate", "zip", "tqdm")
_VIEWS = ("items", "keys", "values")
_EXITS = ("exit", "_exit", "quit")


@dataclass(eq=False)
class Turn:
    """The count at which a comparison comes out otherwise."""

    binding: Binding
    count: int
    is_early: bool  # it is made before the optimizer's step
    is_a_stage: bool = True
    ends: bool = False  # the loop


class Truth(NamedTuple):
    turns: tuple[Turn, ...]
    deciding: tuple[Turn, ...]  # by themselves


class ReadScope(NamedTuple):
    code: CodeType
    own: dict[str, Any]
    globals: dict[str, Any]


@dataclass
class Outlook:
    target: Binding | None = None  # of a `for` loop that counts
    numbers: range | None = None  # that the target takes
    length: int | None = None
    is_over_a_list: bool = False
    counts: dict[Binding, int] = field(default_factory=dict)  # as they are now, of the target and of what is added to
    rises: dict[Binding, float] = field(default_factory=dict)  # in each round
    turns: list[Turn] = field(default_factory=list)
    early_periods: list[tuple[Binding, float, float]] = field(default_factory=list)  # with the dividend and the divisor


def look_ahead(frame: FrameType, loop: Loop, step: Collection[tuple[str, int]]) -> Outlook:
    """`step` has the lines that lead to the optimizer's step."""
    return _LoopReader(frame, step).read(loop)


class _LoopReader:
    def __init__(self, frame: FrameType, step: Collection[tuple[str, int]]) -> None:
        self._root, self._step = ReadScope(frame.f_code, dict(frame.f_locals), frame.f_globals), step
        self._outlook = Outlook()
        self._found: dict[Binding, int] = {}
        self._assigned: dict[Binding, object] = {}
        self._is_early, self._returned = True, _UNKNOWN
        self._branches = self._calls = self._depth = 0

    def read(self, loop: Loop) -> Outlook:
        if isinstance(loop, ast.For):
            self._read_head(loop)
        else:
            _end_at(self._value(loop.test, self._root))
        self._run_all(loop.body, self._root)
        return self._outlook

    def _read_head(self, loop: ast.For) -> None:
        outlook, source, start = self._outlook, loop.iter, None
        while isinstance(source, ast.Call) and name_of(source.func) in _PASSING_ON and source.args:
            if name_of(source.func) == "enumerate":
                given = [*source.args[1:], *(each.value for each in source.keywords), ast.Constant(0)]
                start = self._value(given[0], self._root)
            source = source.args[0]
        if isinstance(source, ast.Call) and isinstance(source.func, ast.Attribute) and source.func.attr in _VIEWS:
            source = source.func.value
        items = self._value(source, self._root)
        if isinstance(inner := _attribute(items, "iterable"), range):  # tqdm's
            items = inner
        outlook.length, outlook.is_over_a_list = _length(items), type(items) in _TABLES
        if isinstance(start, Linear) and outlook.length:
            items = range(int(start.now), int(start.now) + outlook.length)
        first = loop.target.elts[0] if isinstance(loop.target, ast.Tuple) else loop.target
        self._value(first, self._root)
        if (binding := self._binding(first, self._root)) in self._found and type(items) not in _TABLES:
            assert binding is not None
            outlook.target, outlook.counts[binding] = binding, self._found[binding]
            outlook.numbers = items if isinstance(items, range) and self._found[binding] in items else None

    def _run_all(self, nodes: Collection[ast.AST], scope: ReadScope) -> None:
        for node in nodes:
            self._value(node, scope) if isinstance(node, ast.expr) else self._run(node, scope)

    def _run(self, node: ast.AST, scope: ReadScope) -> None:
        match node:
            case ast.Assign(targets, value):
                self._assign(targets, self._value(value, scope), scope)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign([target], self._value(value, scope), scope)
            case ast.AugAssign(target, operation, value):
                before, change = self._value(target, scope), self._value(value, scope)
                change = change if isinstance(change, Linear) else Linear(1, {})
                self._assign([target], linear.combine(before, operation, change), scope)
            case ast.If(test, body, orelse):
                truth = self._value(test, scope)
                if any(self._leaves(each, scope) for each in (*body, *orelse)):
                    _end_at(truth)
                self._branches += 1
                self._run_all([*body, *orelse], scope)
                self._branches -= 1
            case ast.While(test, body):
                _end_at(self._value(test, scope))
                self._run_all(body, scope)
            case ast.For(target, source, body):
                self._go_over(target, source, body, scope)
            case ast.Return(ast.expr() as value):
                self._returned = self._value(value, scope)
            case _ if not isinstance(node, _UNREAD):
                self._run_all(list(ast.iter_child_nodes(node)), scope)
        if isinstance(node, ast.stmt):
            lines = range(node.lineno, (node.end_lineno or 0) + 1)
            self._is_early &= not any(file == scope.code.co_filename and line in lines for file, line in self._step)

    def _go_over(self, target: ast.expr, source: ast.expr, body: Collection[ast.AST], scope: ReadScope) -> None:
        """Item by item for a short table, which may hold the counts at which stages begin."""
        items = self._value(source, scope)
        if _is_a_table(items) and self._calls < _MOST_CALLS:
            for item in tuple(items):
                self._calls += 1
                self._assign([target], item, scope)
                self._run_all(body, scope)
            return
        self._assign([each for each in ast.walk(target) if isinstance(each, ast.Name)], Linear(0, {}), scope)
        self._run_all(body, scope)

    def _leaves(self, node: ast.stmt, scope: ReadScope) -> bool:
        match node:
            case ast.Expr(ast.Call(function)):
                return name_of(function) in _EXITS
        return isinstance(node, ast.Break | ast.Raise) or (isinstance(node, ast.Return) and scope is self._root)

    def _assign(self, targets: Collection[ast.expr], value: Any, scope: ReadScope) -> None:
        for target in targets:
            if isinstance(target, ast.Tuple):
                fits = type(value) in (tuple, list) and len(value) == len(target.elts)
                for part, each in zip(target.elts, value if fits else itertools.repeat(_UNKNOWN), strict=False):
                    self._assign([part], each, scope)
            elif binding := self._binding(target, scope):
                self._assigned[binding], now = linear.of(value), self._found.get(binding, 0)
                has_grown = isinstance(value, Linear) and binding in value.slopes and value.now > self._found[binding]
                if has_grown and (now or not self._branches):  # a count of failures stays at 0
                    self._outlook.counts[binding], self._outlook.rises[binding] = now, value.now - now

    def _value(self, node: ast.expr, scope: ReadScope) -> Any:
        match node:
            case ast.Constant(constant):
                return linear.of(constant)
            case ast.Name() | ast.Attribute() | ast.Subscript(slice=ast.Constant(str())):
                return self._load(binding) if (binding := self._binding(node, scope)) else _UNKNOWN
            case ast.Subscript(part, index):
                return self._item(self._value(part, scope), self._value(index, scope))
            case ast.ListComp(part, [clause]) | ast.GeneratorExp(part, [clause]) | ast.SetComp(part, [clause]):
                outside = dict(self._assigned)
                self._go_over(clause.target, clause.iter, [*clause.ifs, part], scope)
                self._assigned = outside
            case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts):
                return tuple(self._value(each, scope) for each in parts)
            case ast.BinOp(left, operation, right):
                return self._combine(self._value(left, scope), operation, self._value(right, scope))
            case ast.UnaryOp(ast.USub(), part):
                return linear.combine(Linear(0, {}), ast.Sub(), self._value(part, scope))
            case ast.UnaryOp(ast.Not(), part):
                return truth if isinstance(truth := self._value(part, scope), Truth) else _UNKNOWN
            case ast.Compare(left, operations, others):
                turns = tuple(self._turns(operations, [self._value(each, scope) for each in (left, *others)]))
                self._outlook.turns += turns
                return Truth(turns, turns)
            case ast.BoolOp(operation, parts):
                return _joined([self._value(each, scope) for each in parts], is_either=isinstance(operation, ast.Or))
            case ast.Call(function, arguments, keywords):
                named = {each.arg or "": self._value(each.value, scope) for each in keywords}
                given = [self._value(each, scope) for each in arguments]
                return self._call(self._value(function, scope), given, named)
            case _ if not isinstance(node, _UNREAD):
                self._run_all(list(ast.iter_child_nodes(node)), scope)
        return _UNKNOWN

    def _binding(self, node: ast.expr, scope: ReadScope) -> Binding | None:
        match node:
            case ast.Name(name):
                is_captured = name in scope.code.co_freevars and name in self._root.code.co_cellvars
                if is_captured or (scope is self._root and name in _own_names(scope.code)):
                    return Binding(None, name)
                return Binding(scope.own if name in _own_names(scope.code) else scope.globals, name, is_an_item=True)
            case ast.Attribute(part, name) if _is_readable(owner := self._value(part, scope)):
                return Binding(owner, name)
            case ast.Subscript(part, ast.Constant(str(name))) if isinstance(owner := self._value(part, scope), Mapping):
                return Binding(owner, name, is_an_item=True)
        return None

    def _load(self, binding: Binding) -> Any:
        if binding in self._assigned:
            return self._assigned[binding]
        value = _UNKNOWN
        with contextlib.suppress(Exception):  # the user's properties run
            value = binding.get(self._root.own, vars(builtins).get(binding.name))
        if type(value) is not int:
            return linear.of(value)
        self._found[binding] = value
        return Linear(value, {binding: 1})

    def _item(self, table: Any, index: object) -> Any:
        """In `sizes[epoch // 10]`, each size that differs from the one before begins a stage."""
        if not (_is_a_table(table) and isinstance(index, Linear) and type(index.now) is int):
            return _UNKNOWN
        numbers = [each.now if isinstance(each := linear.of(item), Linear) else id(each) for item in table]
        for place in range(1, len(table)) if not isinstance(table, dict) else ():
            if numbers[place] != numbers[place - 1]:
                self._outlook.turns += self._turns([ast.GtE()], [index, Linear(place, {})])
        with contextlib.suppress(LookupError):
            return linear.of(table[index.now])
        return _UNKNOWN

    def _combine(self, left: object, operation: ast.operator, right: object) -> Linear | None:
        if isinstance(operation, ast.Mod) and isinstance(left, Linear) and isinstance(right, Linear) and self._is_early:
            self._outlook.early_periods += [(binding, left.now, right.now) for binding in left.slopes]
        return linear.combine(left, operation, right)

    def _turns(self, operations: list[ast.cmpop], sides: list[object]) -> Iterator[Turn]:
        for left, operation, right in zip(sides, operations, sides[1:], strict=False):
            for binding, ahead in linear.turns(left, operation, right):
                yield Turn(binding, self._found[binding] + ahead, self._is_early)

    def _call(self, called: Any, given: list[Any], named: dict[str, Any]) -> Any:
        if inspect.isbuiltin(called) and type(called.__self__) is dict and called.__name__ in _VIEWS:
            return tuple(called()) if _is_a_table(called.__self__) else _UNKNOWN
        if (called is enumerate or called is zip) and given and all(map(_is_a_table, given)):
            return tuple(called(*given[: 1 if called is enumerate else None]))
        if called is len and given:
            return linear.of(_length(given[0]))
        if (called is int or called is float) and given:
            return given[0] if isinstance(given[0], Linear) else _UNKNOWN
        if called is range or _attribute(called, "__name__") == "trange":
            with contextlib.suppress(AttributeError, TypeError, ValueError):
                return range(*(int(each.now) for each in given))
        if self._calls >= _MOST_CALLS or self._depth >= _DEEPEST or not (scope := _entered(called, given, named)):
            return _UNKNOWN
        self._calls, self._depth, self._returned = self._calls + 1, self._depth + 1, _UNKNOWN
        self._run_all(_body(scope.code), scope)
        self._depth -= 1
        return self._returned


def _entered(called: Any, given: list[Any], named: dict[str, Any]) -> ReadScope | None:
    """None unless it is the user's function, and takes these arguments."""
    if isinstance(called, torch.nn.Module):
        inner = _attribute(called, "module")  # of DDP
        called = _attribute(inner if isinstance(inner, torch.nn.Module) else called, "forward")
    if inspect.ismethod(called):
        called, given = called.__func__, [called.__self__, *given]
    if not inspect.isfunction(called) or not inspect.isfunction(called := inspect.unwrap(called)):
        return None
    if not frames.is_users(called.__code__.co_filename):
        return None
    try:
        call = inspect.signature(called).bind_partial(*given, **{name: named[name] for name in filter(None, named)})
        captured = inspect.getclosurevars(called).nonlocals
    except (TypeError, ValueError):
        return None
    call.apply_defaults()
    return ReadScope(called.__code__, {**captured, **call.arguments}, called.__globals__)


@functools.lru_cache(maxsize=256)
def _body(code: CodeType) -> list[ast.stmt]:
    for node in ast.walk(syntax.parse(code.co_filename)):
        if isinstance(node, ast.FunctionDef) and syntax.first_line(node) == code.co_firstlineno:
            return node.body
    return []


def _end_at(truth: object) -> None:
    """For the test under which a loop is left."""
    for turn in truth.turns if isinstance(truth, Truth) else ():
        turn.is_a_stage, turn.ends = False, turn.ends or turn in truth.deciding  # type: ignore[attr-defined]


def _joined(parts: list[object], *, is_either: bool) -> Truth:
    """In `limit and step >= limit`, the comparison still decides."""
    truths = [each for each in parts if isinstance(each, Truth)]
    decides = is_either or (len(truths) == 1 and not any(each is _UNKNOWN for each in parts))
    turns = tuple(turn for each in truths for turn in each.turns)
    return Truth(turns, tuple(turn for each in truths for turn in each.deciding) if decides else ())


def _own_names(code: CodeType) -> tuple[str, ...]:
    return *code.co_varnames, *code.co_cellvars, *code.co_freevars


def _is_a_table(value: Any) -> bool:
    return type(value) in _TABLES and 0 < len(value) <= _LONGEST_TABLE


def _is_readable(owner: object) -> bool:
    return owner is not _UNKNOWN and not isinstance(owner, torch.Tensor | Linear | Truth)


def _attribute(owner: object, name: str) -> Any:
    with contextlib.suppress(Exception):  # the user's properties run
        return getattr(owner, name) if _is_readable(owner) else _UNKNOWN
    return _UNKNOWN


def _length(items: object) -> int | None:
    with contextlib.suppress(Exception):  # the user's `__len__` runs
        return len(items) if isinstance(items, Sized) and not isinstance(items, Linear | Truth) else None
    return None
