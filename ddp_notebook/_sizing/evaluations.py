"""An evaluation is cut to a few batches. What it keeps of each is counted for those that were left out too."""

import dataclasses
import itertools
import weakref
from typing import NamedTuple

from ddp_notebook._code import frames
from ddp_notebook._findings import count
from ddp_notebook._results.estimate import gib
from ddp_notebook._sizing import origins
from ddp_notebook._sizing.trace import Allocation, MemoryTrace, at
from ddp_notebook._taps.batches import Iteration
from ddp_notebook._taps.cuts import cuts
from ddp_notebook._taps.epoch_cut import epoch_cut
from ddp_notebook._taps.listeners import Listener

_WHOLE_BATCHES = 4  # before the last, which may be short
_LEAST_KEPT = 2**20  # bytes in all
_NEARLY = 0.8


class CutEvaluation(NamedTuple):
    starts: list[int]  # of its batches
    end: int
    left_out: int
    place: frames.Place | None


class Evaluations(Listener):
    name = "evaluations"

    def __init__(self, trace: MemoryTrace) -> None:
        self._trace = trace
        self._starts: weakref.WeakKeyDictionary[Iteration, list[int]] = weakref.WeakKeyDictionary()
        self._cut: list[CutEvaluation] = []

    def install(self) -> None:
        epoch_cut.brief = _WHOLE_BATCHES + 1

    @cuts.giving.hear
    def _on_batch(self, iteration: Iteration) -> None:
        self._starts.setdefault(iteration, []).append(self._trace.tick())

    @cuts.ran_out.hear
    def _on_end(self, iteration: Iteration) -> None:
        own, starts = epoch_cut.passes.get(iteration), self._starts.pop(iteration, [])
        if own and own.length and iteration.is_cut and not own.has_spanned_training and len(starts) > _WHOLE_BATCHES:
            *_, end = (self._trace.tick() for _ in range(3))  # the first two are for what was left out
            self._cut.append(CutEvaluation(starts, end, own.length - iteration.given, origins.caller().place))

    def add_what_was_left_out(self) -> None:
        """Once the code has ended, when it is known how long it held each tensor."""
        allocations, add = self._trace.on_gpus(), self._trace.add_ended
        for each in self._cut:
            spans = list(itertools.pairwise(each.starts))[:_WHOLE_BATCHES]
            made = [[one for one in allocations if start < one.born < end < one.died] for start, end in spans]
            kept = [[one for one in batch if one.died > each.end] for batch in made[1:]]  # the first fills caches
            listed, joined = min(sum(one.size for one in batch) for batch in kept), _growth_of_one_tensor(made)
            if (size := (listed + joined) * each.left_out) < _LEAST_KEPT:
                continue
            last = [one for one in allocations if each.starts[-1] < one.born < each.end < one.died]
            like = max(last if joined and last else kept[-1] or made[-1], key=lambda one: one.size)
            like = dataclasses.replace(
                like, layer=None, is_on_gpu=True, attributes=None, place=like.place or each.place
            )
            add(dataclasses.replace(like, size=size, born=each.end - 2, died=max(like.died, each.end)))
            if joined:  # each batch is joined to a copy of all that came before
                add(dataclasses.replace(like, size=joined * each.left_out, born=each.end - 1, died=each.end))
            self._trace.assume(
                f"The evaluation{at(each.place)} keeps {gib(listed + joined)} of each batch on the GPU. That was "
                f"counted for the {count(each.left_out, 'batch', 'batches')} that did not run too."
            )


def _growth_of_one_tensor(made: list[list[Allocation]]) -> int:
    """Of one that each batch replaces with a longer one, as `torch.cat` does. Samples that vary do not rise so."""
    sizes = [max((each.size for each in batch), default=0) for batch in made]
    is_growing = sizes[0] and all(size >= _NEARLY * number * sizes[0] for number, size in enumerate(sizes, 1))
    return sizes[-1] // len(sizes) if is_growing and sizes == sorted(set(sizes)) else 0
