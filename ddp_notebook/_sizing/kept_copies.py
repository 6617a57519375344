"""A copy of the weights that is made between epochs, as of the best so far, stays while the training goes on."""

import collections
import dataclasses

from ddp_notebook._results.estimate import gib
from ddp_notebook._sizing.trace import Allocation, MemoryTrace

_LEAST_KEPT = 2**20  # bytes in all


class KeptCopies:
    def __init__(self, trace: MemoryTrace) -> None:
        self._trace = trace
        self._counted: set[Allocation] = set()

    def count_in_the_steps(self, where: str) -> None:
        """Where the training's loop would go round again. A copy that replaces an earlier one adds nothing."""
        trace, now = self._trace, self._trace.tick()
        start, end = trace.steps[1].began, trace.steps[-1].began
        copies = [each for each in trace.on_gpus() if _may_be_a_copy(each) and each.died > end and each.born != start]
        replaced = collections.Counter(each.size for each in copies if each.born < end and each.died < now)
        kept = []
        for each in (each for each in copies if each.born > end and each.died > now):
            replaced[each.size] -= 1
            if replaced[each.size] < 0 and each not in self._counted:
                kept.append(each)
        if (size := sum(each.size for each in kept)) < _LEAST_KEPT:
            return
        self._counted.update(kept)
        for each in kept:
            died = each.born - 0.5  # just before the copy itself is made
            trace.add_ended(dataclasses.replace(each, born=start, died=died, step=2, is_on_gpu=True, attributes=None))
        trace.assume(
            f"The loop{where} keeps {gib(size)} that it made after a step, so that was counted in every step. If it "
            "keeps as much again each time, it needs more."
        )


def _may_be_a_copy(each: Allocation) -> bool:
    """Not what FSDP has gathered for an evaluation, which the next step would gather too."""
    if each.part == "parameters":
        return not each.is_wrappers
    return each.part == "other" and not each.is_workspace and not each.is_bucket
