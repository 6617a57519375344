"""Numbers that move in step with the program's counters, and where a comparison of two of them turns."""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from ddp_notebook._sizing import steering

_ORDERS: dict[type, Callable[[float, float], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MOST_MEMBERS = 1000


@dataclass(frozen=True, eq=False)
class Binding:
    """Where a value is kept. With no owner, it is a local variable of the loop's frame."""

    owner: Any
    name: str
    is_an_item: bool = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Binding) and other.owner is self.owner and other.name == self.name

    def __hash__(self) -> int:
        return hash((id(self.owner), self.name))

    def get(self, variables: Mapping[str, Any], default: object = None) -> Any:
        if self.owner is None or self.is_an_item:
            return (variables if self.owner is None else self.owner).get(self.name, default)
        return getattr(self.owner, self.name)

    def put(self, frame: FrameType, value: object) -> None:
        if self.owner is None:
            steering.put(frame, ast.Name(self.name), value)
        else:
            (operator.setitem if self.is_an_item else setattr)(self.owner, self.name, value)


class Linear(NamedTuple):
    now: float
    slopes: Mapping[Binding, float]  # by how much it rises when that integer rises by 1


def of(value: object) -> Any:
    """Anything but a finite number stays as it is."""
    is_a_number = type(value) in (int, float) and abs(value) < 2**63  # type: ignore[arg-type]
    return Linear(value, {}) if is_a_number else value  # type: ignore[arg-type]


def combine(left: object, operation: ast.operator, right: object) -> Linear | None:
    """A product is taken to move with one factor at a time."""
    if not (isinstance(left, Linear) and isinstance(right, Linear)):
        return None
    match operation:
        case ast.Add():
            now, by_left, by_right = left.now + right.now, 1.0, 1.0
        case ast.Sub():
            now, by_left, by_right = left.now - right.now, 1, -1
        case ast.Mult():
            now, by_left, by_right = left.now * right.now, right.now, left.now
        case ast.Div() | ast.FloorDiv() if right.now:
            now = left.now / right.now if isinstance(operation, ast.Div) else left.now // right.now
            by_left, by_right = 1 / right.now, 0
        case ast.Pow() if 0 < left.now <= 10 and abs(right.now) <= 18:  # as in 10**4. It is taken to stand still.
            now, by_left, by_right = left.now**right.now, 0, 0
        case _:
            return None
    bindings = {**left.slopes, **right.slopes}
    slopes = {each: by_left * left.slopes.get(each, 0) + by_right * right.slopes.get(each, 0) for each in bindings}
    return Linear(now, {binding: slope for binding, slope in slopes.items() if slope})


def turns(left: object, operation: ast.cmpop, right: object) -> Iterator[tuple[Binding, int]]:
    """How far each integer must rise for the order of the two to change, or for them to become equal."""
    if isinstance(operation, ast.In | ast.NotIn):
        is_listed = isinstance(right, list | tuple | set | frozenset | dict | range) and not isinstance(right, Linear)
        for member in right if is_listed and len(right) <= _MOST_MEMBERS else ():  # type: ignore[attr-defined,arg-type]
            yield from turns(left, ast.Eq(), of(member))
        return
    if (gap := combine(left, ast.Sub(), right)) is None or isinstance(operation, ast.Is | ast.IsNot):
        return
    for binding, slope in gap.slopes.items():
        level = round(-gap.now / slope, 6)
        if order := _ORDERS.get(type(operation)):
            later = (math.ceil(level), math.floor(level) + 1)
            found = [ahead for ahead in later if order((ahead - level) * slope, 0) != order(gap.now, 0)]
        else:
            found = [int(level)] * (level == int(level))
        yield from ((binding, ahead) for ahead in found[:1] if ahead > 0)
