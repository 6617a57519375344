"""Brings forward what the training does at counts that the first steps do not reach.

Only the condition is shown the later count, so the code under it still sees the real one.
"""

import ast
import contextlib
import math
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from ddp_notebook._code import syntax
from ddp_notebook._sizing import counts, steering
from ddp_notebook._sizing.counts import Condition, Period, Threshold, name_of
from ddp_notebook._sizing.steering import Loop, Substitution, Variable
from ddp_notebook._taps.backward import backward

# The first makes an optimizer's state, the second runs with it, and the last may have a short batch.
STEPS_OF_A_STAGE = 3


class Due(NamedTuple):
    substitution: Substitution
    is_a_stage: bool


class Schedule:
    def __init__(self, stack: Sequence[FrameType]) -> None:
        """From the user's frames at a step. A counter is what their loops set or their files add to, never a rank."""
        self._at_the_step = {(frame.f_code.co_filename, frame.f_code.co_name): frame.f_lineno for frame in stack}
        files = sorted({file for file, _ in self._at_the_step})
        nodes = [(file, node) for file in files for node in ast.walk(syntax.parse(file))]
        self._functions = {node.name: (file, node) for file, node in nodes if isinstance(node, ast.FunctionDef)}
        loops = [(frame, loop) for frame in stack for loop in steering.loops_around(frame)]
        self._loops = {loop for _, loop in loops}
        self._innermost = next((list(found)[-1] for found in map(steering.loops_around, stack) if found), None)
        added = [node for _, node in nodes if isinstance(node, ast.AugAssign)]
        self._counters = {name for each in (*self._loops, *added) for name in counts.stored_in(each)}
        self._tallies = {name_of(each.target) for each in added if getattr(each.value, "value", None) == 1}
        self._reached: dict[str, int] = {}  # by the variables of `for` loops and sums of them, which may start again
        self._lasts: dict[str, int] = {}  # that those over a range will reach
        for frame, loop in loops:
            if isinstance(loop, ast.For):
                self._read(frame, counts.stored_in(loop.target))
                self._read_range(frame, loop)
        for frame, loop in loops:
            self._read(frame, counts.sums_in(loop, {*self._reached, *self._tallies}))
        self._done: set[Period | Threshold] = set()
        self._planned: set[Condition] = set()
        self._owed: set[Loop] = set()  # a further epoch, since a stage begins only at the end of the next
        self._runs_stages = False

    def has_a_range(self, loop: Loop) -> bool:
        return isinstance(loop, ast.For) and name_of(loop.target) in self._lasts

    def has_another_round(self, loop: Loop) -> bool:
        name = name_of(loop.target) if isinstance(loop, ast.For) else ""
        return self._reached.get(name, 0) < self._lasts.get(name, math.inf)

    def steps_for_the_rest(self, frame: FrameType, loop: Loop) -> int:
        """How many the loop must go on for. It does not depend on which lines ran, so that all ranks agree."""
        file, steps = frame.f_code.co_filename, STEPS_OF_A_STAGE * (loop in self._owed)
        self._owed.discard(loop)
        step_line = self._at_the_step.get((file, frame.f_code.co_name), 0)
        for home, condition, is_early in self._conditions_in(file, loop, step_line, set()):
            if condition in self._planned:
                continue
            self._planned.add(condition)
            own = frame if home is loop else None  # another function's variables cannot be read yet
            if is_early and any(self._is_to_come(each, own) for each in condition.periods):
                steps = max(steps, 1)
            elif not condition.periods and any(self._is_to_come(each, own) for each in condition.thresholds):
                steps, self._runs_stages = max(steps, STEPS_OF_A_STAGE + (not is_early)), True
                self._owed |= set() if is_early or loop is self._innermost else {loop}
        return steps

    def make_due(self, frame: FrameType) -> Due | None:
        """On the line that the frame is about to run. A period is made due once, and a stage from then on."""
        if (condition := counts.conditions(frame.f_code.co_filename).get(frame.f_lineno)) is None:
            return None
        with contextlib.suppress(Exception):  # the user's properties run
            for period in condition.periods:
                if self._counts(period, frame, frame.f_lineno):
                    self._done.add(period)
                    later = self._next_due(period, condition, frame)
                    if later is not None and later != steering.evaluate(frame, period.counter):
                        return Due(steering.substitute(frame, period.counter, later, condition.whole), False)
            if self._runs_stages and not condition.periods and (turns := self._turns(condition, frame)):
                _, later, threshold = turns[0]
                self._done |= set() if threshold.lasts else {threshold}
                return Due(steering.substitute(frame, threshold.counter, later, condition.whole), True)
        return None

    def _read(self, frame: FrameType, names: set[str]) -> None:
        self._reached |= {name: value for name in names if type(value := frame.f_locals.get(name)) is int}

    def _read_range(self, frame: FrameType, loop: ast.For) -> None:
        for node in ast.walk(loop.iter):
            if isinstance(node, ast.Call) and name_of(node.func).endswith("range") and not counts.has_calls(*node.args):
                with contextlib.suppress(Exception):  # the user's properties run
                    numbers = range(*(steering.evaluate(frame, each) for each in node.args))
                    if self._reached[name := name_of(loop.target)] in numbers:
                        self._lasts[name] = numbers[-1]

    def _conditions_in(
        self, file: str, scope: ast.AST, step_line: float, seen: set[str]
    ) -> Iterator[tuple[ast.AST, Condition, bool]]:
        """Also in the functions that it names. Each comes with its scope, and whether it is met before the step."""
        for node in (each for each in ast.walk(scope) if isinstance(each, ast.expr)):
            if (condition := counts.conditions(file).get(node.lineno)) and condition.whole is node:
                yield scope, condition, node.lineno <= step_line
            elif isinstance(node, ast.Call) and (name := name_of(node.func)) in self._functions.keys() - seen:
                seen.add(name)
                home, function = self._functions[name]
                inner = self._at_the_step.get((home, name), math.inf if node.lineno <= step_line else 0)
                yield from self._conditions_in(home, function, inner, seen)

    def _is_to_come(self, part: Period | Threshold, frame: FrameType | None) -> bool:
        name = name_of(part.counter)
        if frame is None:
            return name in self._reached or name in self._tallies
        with contextlib.suppress(Exception):  # the user's properties run
            if isinstance(part, Threshold):
                return self._turn(part, frame) is not None
            now, divisor = steering.evaluate(frame, part.dividend), steering.evaluate(frame, part.divisor)
            if divisor <= now <= backward.total:  # it has come round by itself, as for accumulation
                self._done.add(part)
            return self._counts(part, frame, part.counter.lineno) and divisor <= self._lasts.get(name, math.inf) + 1
        return False

    def _counts(self, part: Period | Threshold, frame: FrameType, line: int) -> bool:
        """Whether its variable is the training's counter, and not, say, an evaluation's own `i`."""
        name, around = name_of(part.counter), syntax.around(frame.f_code.co_filename, line)
        others = (node for node in around if isinstance(node, Loop) and node not in self._loops)
        if name not in self._counters or part in self._done or any(name in counts.stored_in(node) for node in others):
            return False
        return type(steering.evaluate(frame, part.counter)) is int

    def _next_due(self, period: Period, condition: Condition, frame: FrameType) -> int | None:
        """Past the start in `step > 5000 and step % 100 == 0`."""
        now, dividend, divisor, remainder = (steering.evaluate(frame, each) for each in period)
        name = name_of(period.counter)
        turns = self._turns(condition, frame)
        starts = (at for ends, at, each in turns if each.lasts and not ends and name_of(each.counter) == name)
        start = max(now, self._reached.get(name, 0), 1, *starts)  # code often makes an exception for 0
        later = start + (remainder - dividend + now - start) % divisor
        return later if type(later) is int and later <= self._lasts.get(name, later) else None

    def _turns(self, condition: Condition, frame: FrameType) -> list[tuple[bool, int, Threshold]]:
        """Those at which a comparison begins to hold come first, and of them the soonest."""
        found = [(*turn, each) for each in condition.thresholds if (turn := self._turn(each, frame))]
        return sorted(found, key=lambda each: each[:2])

    def _turn(self, threshold: Threshold, frame: FrameType) -> tuple[bool, int] | None:
        """Whether the comparison holds, and the first count to come at which that changes."""
        (counter, side, comparison), name = threshold, name_of(threshold.counter)
        if not self._counts(threshold, frame, comparison.lineno):
            return None
        now = steering.evaluate(frame, counter)
        if name not in self._reached and not (name in self._tallies and now > 0):  # a tally of failures stays at 0
            return None
        reached, added = max(now, self._reached.get(name, now)), steering.evaluate(frame, side) - now
        bounds = _numbers([steering.evaluate(frame, each) for each in (comparison.left, *comparison.comparators)])
        near = sorted(math.ceil(bound - added) + more for bound in bounds for more in (0, 1))
        holds = _holds_at(frame, counter, reached, comparison)
        to_come = (each for each in near if reached < each <= self._lasts.get(name, each))
        return next(((holds, each) for each in to_come if _holds_at(frame, counter, each, comparison) != holds), None)


def _numbers(value: object) -> list[float]:
    if isinstance(value, list | tuple | set | dict):
        return [number for each in value for number in _numbers(each)]
    return [value] if isinstance(value, int | float) and math.isfinite(value) else []


def _holds_at(frame: FrameType, counter: Variable, count: int, comparison: ast.Compare) -> bool:
    substitution = steering.substitute(frame, counter, count, comparison)
    try:
        return bool(steering.evaluate(frame, comparison))
    finally:
        substitution.undo()
