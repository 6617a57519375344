"""With several optimizers, follows gradients from one's backward pass into another's step, as in a GAN."""

import itertools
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
from ddp_notebook._taps.run import run

_PASSES, _SUMMED = 16, 8  # after an optimizer's first step; of its gradients
_Sums = dict[str, torch.Tensor]  # by the parameter's name


@dataclass
class _BackwardPass:
    site: int
    before: dict[int, _Sums]  # by the optimizer's number
    reached: set[tuple[int, str]]  # the parameters in its graph, unless a wrapper puts others in their place
    after: dict[int, _Sums] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)  # the sites of the optimizers' steps that came straight after


class Leaks(Listener):
    name = "leaked-gradient"

    def __init__(self) -> None:
        self._held: weakref.WeakKeyDictionary[Optimizer, tuple[int, dict[int, str]]] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._passes: list[_BackwardPass] = []

    @training.planned.hear
    def _on_plan(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        if optimizer not in self._held:
            names = {id(parameter): name for share in shares for name, parameter in share.parameters.items()}
            self._held[optimizer], self._passes = (next(self._numbers), names), []
            self.wake()

    @backward.beginning.hear
    def _before_backward(self, losses: Sequence[object]) -> None:
        self._judge(False)
        if len(self._held) < 2 or len(self._passes) == _PASSES:
            self._passes = []
            self.rest(training.planned)
        else:
            leaves = [id(node.variable) for node in backward.leaves()]
            reached = {(number, names[key]) for number, names in self._held.values() for key in leaves if key in names}
            self._passes.append(_BackwardPass(callers.backward_site(), self._sums(), reached))

    @backward.ended.hear
    def _after_backward(self) -> None:
        if self._passes:
            self._passes[-1].after = self._sums()

    @training.stepped.hear
    def _on_step(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        if self._passes and optimizer in self._held:
            self._passes[-1].steps[self._held[optimizer][0]] = threads.site()

    @run.ended.hear
    def _judge(self, failed: bool) -> None:
        """If one optimizer had the latest pass to itself: did it also use a pass that only others stepped after?"""
        if failed or not self._passes or len(self._passes[-1].steps) != 1:
            return
        [(number, site)] = self._passes[-1].steps.items()
        start = max((at for at, each in enumerate(self._passes[:-1]) if each.steps), default=None)
        if start is None or number in self._passes[start].steps:
            return
        sites = self._passes[start].site, site
        marks = [sums.get(number, {}) for each in self._passes[start:] for sums in (each.before, each.after)]
        reached = {name for holder, name in self._passes[start].reached if holder == number}
        leaked = Reading((total for sums in marks for total in sums.values()), lambda: _leaked(marks, reached))

        def tell() -> None:
            outbox.post(Suspected("leaked", number, leaked.value, len(leaked.value), sites))

        backlog.after([leaked], self, tell)

    def _sums(self) -> dict[int, _Sums]:
        found = {}
        for optimizer, (number, names) in self._held.items():
            trained = (p for group in optimizer.param_groups for p in group["params"] if id(p) in names and p.is_leaf)
            totals = ((names[id(p)], digests.total(p.grad)) for p in trained if p.grad is not None)
            found[number] = {name: total for name, total in itertools.islice(totals, _SUMMED) if total is not None}
        return found


def _leaked(marks: list[_Sums], reached: set[str]) -> tuple[str, ...]:
    """The first pass added to them, nothing touched them between passes, and the last added to them again."""
    rows = {name: [sums[name].item() if name in sums else 0.0 for sums in marks] for name in marks[-1]}
    return tuple(
        name
        for name, row in rows.items()
        if row[1] not in (0.0, row[0]) and row[1:-1:2] == row[2::2] and row[-2] != row[-1]
        if name in reached or not row[0]  # otherwise DDP may only have averaged what was there
    )
