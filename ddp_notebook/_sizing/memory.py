"""From a trace to the figures of memory: the peak, its parts, what is reserved, the timeline and growth."""

import bisect
import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddp_notebook._code import frames
from ddp_notebook._results.estimate import PARTS, Holder, Moment, Stretch
from ddp_notebook._results.usage import Growth, MemoryRequest
from ddp_notebook._sizing import allocator
from ddp_notebook._sizing.trace import Allocation, MemoryTrace, located

_MOST_POINTS, _MOST_HOLDERS = 160, 8
_LEAST_GROWTH = 2**20  # bytes in a step; less is a list of numbers, which takes a GPU days to feel
_STEPS_OF_GROWTH = 3  # at least
_STEPS_TO_CONFIRM, _ALLOCATIONS_TO_CONFIRM = (12, 128), 40_000  # which take a few seconds


class Level(NamedTuple):
    """What is held just after an allocation."""

    total: int
    parts: tuple[int, ...]
    allocation: Allocation


class MemoryProfile:
    def __init__(self, trace: MemoryTrace, plain_steps: int) -> None:
        """In steps after the plain ones, code that is due later was brought forward."""
        self._last = min(len(trace.steps) - 1, plain_steps)
        self.trace, everything = trace, trace.on_gpus()
        self.allocations = [each for each in everything if not each.is_workspace]
        ends = [(each.died, each) for each in everything if each.died < math.inf]
        self._events = sorted([*((each.born, each) for each in everything), *ends], key=lambda event: event[0])
        self.levels: list[Level] = []
        held = dict.fromkeys(PARTS, 0)
        for time, each in (event for event in self._events if not event[1].is_workspace):
            held[each.part] += each.size if time == each.born else -each.size
            if time == each.born:
                self.levels.append(Level(sum(held.values()), tuple(held.values()), each))
        self.peak = _highest(self.levels)
        # The first step is never steady, and the last may have a short batch.
        whole = range(min(2, self._last) or 1, max(self._last + 1, 2))
        self.steady = max(reversed(whole), key=lambda step: max((each.total for each in self._in(step)), default=0))

    def parts(self) -> dict[str, int]:
        return {part: max(level.parts[number] for level in self.levels) for number, part in enumerate(PARTS)}

    def alive_at_peak(self) -> list[Allocation]:
        return [each for each in self.allocations if each.born <= self.peak.allocation.born < each.died]

    def holders(self) -> tuple[Holder, ...]:
        sizes: collections.Counter[tuple[str, str, frames.Place | None]] = collections.Counter()
        for each in self.alive_at_peak():
            sizes[each.part, each.module, each.place] += each.size
        most = sizes.most_common(_MOST_HOLDERS)
        return tuple(Holder(PARTS[PARTS.index(part)], size, name, located(at)) for (part, name, at), size in most)

    def reserved(self, room: int | None) -> tuple[int, Allocation | None]:
        """With the first allocation for which there is no room. Then it is what a large enough GPU would reserve."""
        cache, emptied = allocator.chosen()(room), self.trace.emptied[::-1]
        blocks: dict[Allocation, allocator.CachedBlock] = {}
        for time, each in self._events:
            while emptied and emptied[-1] < time:
                emptied.pop()
                cache.empty_cache()
            if time != each.born:
                cache.free(blocks.pop(each))
            elif block := cache.allocate(each.size, each.stream):
                blocks[each] = block
            else:
                return self.reserved(None)[0], each
        return cache.most_reserved, None

    def timeline(self) -> tuple[Stretch, ...]:
        """The setup and a steady step, and the step or the end that holds the peak, if that is higher still."""
        setup = [level for level in self.levels if level.allocation.moment == "setup"]
        stretches, worst = {self.steady: self._in(self.steady)}, self.peak.allocation
        if worst.moment != "setup" and self.peak.total > 1.01 * max(
            each.total for each in stretches[self.steady] or setup
        ):
            stretches[worst.step] = self._in(worst.step)
        last = len(self.trace.steps)
        titles = {
            step: f"step {step}" if step < last else "afterwards" if step > 1 else "the run" for step in stretches
        }
        named = [("setup", setup), *((titles[step], stretches[step]) for step in sorted(stretches))]
        return tuple(_stretch(title, levels) for title, levels in named if levels)

    def growth(self, kept: Mapping[int, frames.Place | None], epoch_steps: int | None) -> Growth | None:
        """What one line makes in each step after the first, and is still there at the end of them all."""
        last = self._last
        steps, end = range(2, last + 1), self.trace.steps[last].began
        if len(steps) < _STEPS_OF_GROWTH:
            return None
        left: dict[frames.Place | None, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        for each in self.allocations:
            if each.step in steps and each.died > end and each.part not in PARTS[:2]:
                left[each.place][each.step] += each.size
        rates = {place: min(sizes[step] for step in steps) for place, sizes in left.items()}
        keeps_graphs = all(step in kept for step in (steps[0] - 1, *steps))
        if sum(rates.values()) < _LEAST_GROWTH and not keeps_graphs:
            return None
        place = max(+collections.Counter(rates), key=lambda place: rates[place], default=None)
        least, most = _STEPS_TO_CONFIRM
        earlier, made = len(self._in(last - 1)), len(self._in(last)) or 1
        is_slowing = made > earlier  # as when each backward pass goes through all the steps before it
        further = least if is_slowing else min(max(_ALLOCATIONS_TO_CONFIRM // made, least), most)
        graphs = located(kept[last]) if keeps_graphs else None
        return Growth(sum(rates.values()), located(place), graphs, further, epoch_steps)

    def _in(self, step: int) -> list[Level]:
        start, end = (
            bisect.bisect_left(self.levels, n, key=lambda each: each.allocation.step) for n in (step, step + 1)
        )
        return [level for level in self.levels[start:end] if level.allocation.moment != "setup"]


def request(allocation: Allocation) -> MemoryRequest:
    return MemoryRequest(
        allocation.size, allocation.moment, allocation.step, allocation.module, located(allocation.place)
    )


def _highest(levels: Sequence[Level]) -> Level:
    return max(levels, key=lambda level: level.total)


def _stretch(title: str, levels: Sequence[Level]) -> Stretch:
    """Each point is the highest of the allocations that it stands for, so that no peak is lost."""
    edges = sorted({len(levels) * number // _MOST_POINTS for number in range(_MOST_POINTS + 1)})
    shown = [_highest(levels[start:end]) for start, end in itertools.pairwise(edges)]
    moments: list[Moment] = [level.allocation.moment for level in shown]
    return Stretch(title, tuple(level.parts for level in shown), tuple(moments))
