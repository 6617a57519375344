"""Plans the further rounds of the training's loops, in which their counters are set ahead to where something begins."""

import itertools
import math
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from ddp_notebook._sizing import steering
from ddp_notebook._sizing.foresight import Outlook, look_ahead
from ddp_notebook._sizing.linear import Binding
from ddp_notebook._sizing.steering import Loop
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.steps import steps

# The first makes an optimizer's state. Of the two that run with it, one may have an epoch's short last batch.
STEPS_OF_A_STAGE = 3
_MOST_STAGES = 6  # in one loop


class Stage(NamedTuple):
    steps: int
    counts: dict[Binding, int]  # at its start


class StagePlan:
    def __init__(self, stack: Sequence[FrameType], *, moves_counters: bool) -> None:
        """From the user's frames at a step, innermost first. It keeps none of them, so their tensors can be freed."""
        step = {(frame.f_code.co_filename, frame.f_lineno) for frame in stack}
        loops = ((frame, loop) for frame in stack for loop in reversed(steering.loops_around(frame)))
        outlooks = {loop: look_ahead(frame, loop, step) for frame, loop in loops}
        for outlook in () if moves_counters else outlooks.values():
            outlook.turns = [each for each in outlook.turns if each.ends]
        self._rounds = math.prod(each.length or math.inf for each in outlooks.values())
        self._ranges = {each.target.name: each.numbers for each in outlooks.values() if each.target and each.numbers}
        self._targets = {loop: each.target for loop, each in outlooks.items() if each.target}
        self._at_their_end = {loop for loop, each in outlooks.items() if _is_at_its_end(each)}
        self.outermost = next(reversed(outlooks), None)
        self._planned: dict[Loop, list[Stage]] = {}
        self._steered: set[Loop] = set()
        self._repeats: list[Stage] | None = None
        taken: set[Binding] = set()  # by a loop further in
        for number, (loop, outlook) in enumerate(outlooks.items()):
            if loop not in self._at_their_end and loop.lineno < loop.body[0].lineno:  # a tracer goes by lines
                self._planned[loop] = self._plan(outlook, outlook.counts.keys() - taken, is_innermost=not number)
                taken.update(outlook.counts)

    @property
    def are_ahead(self) -> bool:
        return any(stage.counts for stages in self._planned.values() for stage in stages)

    def has_another_round(self, loop: Loop) -> bool:
        return loop not in self._at_their_end

    def reach(self, name: str, now: int) -> float:
        """The most that a counter will come to, if all the loops say how long they are."""
        if numbers := self._ranges.get(name):
            return max(numbers[0], numbers[-1])
        return now + self._rounds * max(now, 1) / max(steps.count - 1, 1)

    def repeat_the_end(self) -> None:
        """Once at most, in the next loop that would be left."""
        self._repeats = [Stage(STEPS_OF_A_STAGE, {})] if self._repeats is None else self._repeats

    def take(self, loop: Loop) -> Stage | None:
        """When the loop goes round with no step left. Those further in have ended."""
        if loop not in self._planned:
            return None
        for inner in itertools.takewhile(lambda each: each is not loop, self._planned):
            self._planned[inner] = []
        if not (stages := self._planned[loop] or self._repeats):
            return None
        self._steered.add(loop)
        return stages.pop(0)

    def next_count(self, frame: FrameType, loop: Loop) -> dict[Binding, int]:
        """A `for` loop counts on from where it was set to, whatever its iterator gives."""
        if loop not in self._steered or not (binding := self._targets.get(loop)):
            return {}
        count, numbers = binding.get(frame.f_locals), self._ranges.get(binding.name, range(2**62))
        return {binding: count + numbers.step * (count + numbers.step in numbers)} if type(count) is int else {}

    def _plan(self, outlook: Outlook, counters: set[Binding], *, is_innermost: bool) -> list[Stage]:
        if outlook.is_over_a_list and not is_innermost and (more := (outlook.length or 1) - 1) <= _MOST_STAGES:
            return [Stage(STEPS_OF_A_STAGE, {})] * more  # of phases or sizes. A longer one is taken to hold data.
        reaches = {binding: self._reach_in(outlook, binding) for binding in counters}
        turns = [
            each for each in outlook.turns if each.is_a_stage and each.count <= reaches.get(each.binding, -math.inf)
        ]
        has_early_periods = any(
            binding in reaches and divisor <= reaches[binding] + 1 and not divisor <= now <= backward.total
            for binding, now, divisor in outlook.early_periods  # one that has come round by itself is for accumulation
        )
        counts = {binding: sorted({each.count for each in turns if each.binding == binding}) for binding in counters}
        at_the_end = [
            binding for binding, each in counts.items() if each and each[-1] >= self._near_the_end(outlook, binding)
        ]
        closing = (
            [Stage(1, {binding: counts[binding].pop() for binding in at_the_end})]
            if at_the_end and is_innermost
            else []
        )
        planned = [
            Stage(1, {binding: each[-back] for binding, each in counts.items() if back <= len(each)})
            for back in range(min(max(map(len, counts.values()), default=0), _MOST_STAGES), 0, -1)
        ]
        if not planned:
            return closing or [Stage(1, {})] * has_early_periods
        if is_innermost:
            return [*planned[:-1], planned[-1]._replace(steps=STEPS_OF_A_STAGE + 1), *closing]
        planned[-1] = planned[-1]._replace(steps=STEPS_OF_A_STAGE)
        needs_an_epoch_more = has_early_periods or not all(each.is_early for each in turns)
        return [*planned, *[Stage(STEPS_OF_A_STAGE, {})] * needs_an_epoch_more]

    def _near_the_end(self, outlook: Outlook, binding: Binding) -> float:
        """From this count on, the real run has no room left for a stage's steps."""
        if binding == outlook.target:
            return outlook.numbers[-1] if outlook.numbers else math.inf
        return outlook.counts[binding] + (self._rounds - steps.count - STEPS_OF_A_STAGE - 1) * outlook.rises[binding]

    def _reach_in(self, outlook: Outlook, binding: Binding) -> float:
        """It leaves room for a stage's steps before a count at which the code would end the loop."""
        ends = (each.count - STEPS_OF_A_STAGE - 2 for each in outlook.turns if each.ends and each.binding == binding)
        return min(self.reach(binding.name, outlook.counts[binding]), *ends, math.inf)


def _is_at_its_end(outlook: Outlook) -> bool:
    is_at_the_last = outlook.target and outlook.numbers and outlook.counts[outlook.target] == outlook.numbers[-1]
    return bool(is_at_the_last) or outlook.length == 1
