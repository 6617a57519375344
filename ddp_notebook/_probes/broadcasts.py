"""Reports both ends of a broadcast or a scatter in the first passes: the root's graph, and the receivers' losses."""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from ddp_notebook._diagnose.faults.lost_gradient import HandedOut
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._parallelisms import training
from ddp_notebook._parallelisms.by_hand import by_hand
from ddp_notebook._probes import digests, gathers
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import callers
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.dataflow import PASSES, Flow, dataflow
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run

_MOST_ROOTS, _MOST_CALLS = 48, 16_384
_Report = Callable[..., HandedOut]


class Broadcasts(Listener):
    name = "broadcast-gradient"

    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[int, ...]] = collections.Counter()  # by the group's members
        self._roots = 0
        # What came before this rank's pass began, and is followed if a module gets it.
        self._early: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[_Report, int]] = weakref.WeakKeyDictionary()
        self._flows: list[tuple[Flow, _Report, int]] = []  # with the root

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), by_hand, dataflow, training]

    @run.cell_began.hear
    def _begin_again(self) -> None:
        self._counts.clear()
        self._roots = 0
        self.wake()

    @collectives.exchanging.hear
    def _on_exchange(self, exchange: CollectiveCall) -> None:
        if exchange.primitive not in ("broadcast", "scatter"):
            return None
        self._counts[exchange.members] += 1
        if self._counts.total() > _MOST_CALLS:  # a rank that only serves others has no backward pass to stop at
            return self.rest(run.cell_began)
        if exchange.has_a_gradient_of_its_own or not torch.is_grad_enabled():
            return None
        report = functools.partial(HandedOut, exchange.members, self._counts[exchange.members])
        if (root := exchange.members[exchange.arguments["root_rank"]]) != dist.get_rank():
            return self._receive([t for t in exchange.received if is_plain(t) and t.is_floating_point()], report, root)
        if (edges := gathers.edges_of(exchange.given)) and self._roots < _MOST_ROOTS:
            self._roots += 1
            outbox.post(report("sent", exchange.name, threads.site(exchange.stack)))
            gathers.when_reached(edges, lambda: outbox.post(report("reached")))
        return None

    def _receive(self, tensors: list[torch.Tensor], report: _Report, root: int) -> None:
        if tensors and (flow := dataflow.follow(callers.current(), tensors)):
            self._flows.append((flow, report, root))
        else:
            self._early.update({tensor.untyped_storage(): (report, root) for tensor in tensors})

    @forward.entered.hear
    def _on_enter(self, module: nn.Module, inputs: object) -> None:
        for leaf in digests.leaves(inputs) if self._early and len(forward.running) == 1 else ():
            if isinstance(leaf, torch.Tensor) and is_plain(leaf) and leaf.untyped_storage() in self._early:
                self._receive([leaf], *self._early.pop(leaf.untyped_storage()))

    @backward.beginning.hear
    def _on_backward(self, losses: Sequence[object]) -> None:
        flows, self._flows = self._flows, []
        for flow, report, root in flows:
            if not flow.is_behind(losses):
                self._flows.append((flow, report, root))
            elif not flow.is_behind([node.variable for node in backward.leaves()]):  # or it may send a gradient back
                outbox.post(report("shared" if root in by_hand.linked | training.partners else "used"))
        if backward.count >= PASSES - 1:
            self._flows.clear()
            self._early.clear()
            self.rest(run.cell_began)
