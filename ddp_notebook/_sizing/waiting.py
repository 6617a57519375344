"""Weights that an optimizer holds and has not trained yet. If it does so later, the job needs more than was seen."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_notebook._code import frames
from ddp_notebook._pretend_gpus import marks
from ddp_notebook._results.estimate import gib
from ddp_notebook._sizing import origins
from ddp_notebook._sizing.trace import Allocation, MemoryTrace, at
from ddp_notebook._taps import calls
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import steps

_LEAST_SHARE = 0.01  # of the peak


class WaitingWeights(Listener):
    name = "waiting-weights"

    def __init__(self, trace: MemoryTrace) -> None:
        self._trace = trace
        self._built: weakref.WeakKeyDictionary[Optimizer, frames.Place | None] = weakref.WeakKeyDictionary()
        self._held: dict[Allocation, frames.Place | None] = {}  # at the last step, with where their optimizer is made
        self._stepped: set[Allocation] = set()
        self._frozen: set[Allocation] = set()

    def unstepped(self, peak: int) -> str:
        """Why the figures may be far too low."""
        idle = {each: place for each, place in self._held.items() if each not in self._stepped}
        if (size := sum(each.size for each in idle)) <= _LEAST_SHARE * peak:
            return ""
        where = at(idle[max(idle, key=lambda each: each.size)])
        return f"The optimizer that is made{where} has {gib(size)} of weights, and had not stepped by the end."

    def assume_frozen(self, peak: int) -> None:
        if (size := sum(each.size for each in self._frozen)) > _LEAST_SHARE * peak:
            self._trace.assume(
                f"{gib(size)} of the optimizer's weights are frozen, and were taken to stay so. If you unfreeze them "
                "later, estimate that stage too."
            )

    @calls.optimizer_built.hear
    def _on_built(self, _: None, optimizer: Optimizer, *arguments: object) -> None:
        self._built[optimizer] = origins.caller().place

    @steps.before.hear
    def _on_step(self, optimizer: Optimizer) -> None:
        weights = _weights(optimizer)
        self._stepped |= self._on_gpus(weights)
        self._frozen |= self._on_gpus(each for each in weights if not each.requires_grad and each.grad is None)
        self._frozen -= self._on_gpus(each for each in weights if each.requires_grad)

    @steps.counted.hear
    def _on_last_step(self) -> None:
        for optimizer, place in list(self._built.items()) if steps.count == steps.limit else ():
            self._held |= dict.fromkeys(self._on_gpus(_weights(optimizer)), place)

    def _on_gpus(self, weights: Iterable[torch.Tensor]) -> set[Allocation]:
        memories = (memory for memory in map(marks.memory_of, weights) if isinstance(memory, torch.UntypedStorage))
        return {held for held in map(self._trace.of, memories) if held.is_gpus()}


def _weights(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
