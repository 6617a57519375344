"""Follows gradients from one of an optimizer's first steps to its next, to see whether anything clears them."""

import itertools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from ddp_notebook._diagnose.faults.suspicions import Suspected
from ddp_notebook._parallelisms import training
from ddp_notebook._parallelisms.base import Share
from ddp_notebook._probes import backlog, digests
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import callers
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.listeners import Listener

_STEPS, _IN_A_ROW, _MOST_SUMS, _NAMED = 5, 2, 129, 8


@dataclass
class _Followed:
    number: int
    steps: int = 0
    # For each gradient that is still there: its sum after the step, and then before and after each backward pass.
    sums: dict[str, tuple[torch.Tensor, list[torch.Tensor]]] = field(default_factory=dict)
    stale: dict[str, int] = field(default_factory=dict)  # for how many steps in a row


class Leftovers(Listener):
    name = "stale-gradient"

    def __init__(self) -> None:
        self._followed: weakref.WeakKeyDictionary[Optimizer, _Followed] = weakref.WeakKeyDictionary()
        self._done: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._numbers = itertools.count()
        self._backward_site = 0

    @backward.beginning.hear
    def _before_backward(self, losses: Sequence[object]) -> None:
        if not self._followed:
            return self.rest(training.stepped)
        self._backward_site = callers.backward_site()
        return self._add_sums()

    @backward.ended.hear
    def _add_sums(self) -> None:
        for followed in self._followed.values():
            for name, (parameter, sums) in list(followed.sums.items()):
                if len(sums) >= _MOST_SUMS or (total := _sum(parameter)) is None:
                    del followed.sums[name]
                else:
                    sums.append(total)

    @training.stepped.hear
    def _on_step(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        if optimizer in self._done:
            return
        self.wake()
        followed = self._followed.get(optimizer) or self._followed.setdefault(optimizer, _Followed(next(self._numbers)))
        self._judge(followed, type(optimizer).__name__)
        followed.steps += 1
        if followed.steps == _STEPS:
            self._done.add(optimizer)
            del self._followed[optimizer]
            return
        held = ((name, parameter, _sum(parameter)) for share in shares for name, parameter in share.parameters.items())
        followed.sums = {name: (parameter, [total]) for name, parameter, total in held if total is not None}

    def _judge(self, followed: _Followed, optimizer: str) -> None:
        stacks = {name: torch.stack(sums) for name, (p, sums) in followed.sums.items() if p.grad is not None}
        stale = Reading(stacks.values(), lambda: [name for name, sums in stacks.items() if _is_stale(sums.tolist())])
        sites = (threads.site(), self._backward_site) if stacks else ()

        def tell() -> None:
            followed.stale = {name: followed.stale.get(name, 0) + 1 for name in stale.value}
            names = tuple(name for name, count in followed.stale.items() if count >= _IN_A_ROW)
            if followed.steps >= _IN_A_ROW and (names or followed.steps > _IN_A_ROW):
                outbox.post(Suspected("uncleared", followed.number, names[:_NAMED], len(names), sites, (optimizer,)))

        backlog.after([stale], self, tell)


def _sum(parameter: torch.Tensor) -> torch.Tensor | None:
    return digests.total(parameter.grad) if parameter.is_leaf and parameter.grad is not None else None


def _is_stale(sums: list[float]) -> bool:
    """What the step left was there for every backward pass, and one of them added to it."""
    used, befores, afters = sums[0], sums[1::2], sums[2::2]
    return befores[:1] == [used] and all(map(math.isfinite, sums)) and all(befores) and befores != afters
