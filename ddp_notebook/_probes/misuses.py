"""Reports collectives that the ranks agree on, and that still give wrong numbers."""

import weakref
from collections.abc import Sequence

import torch

from ddp_notebook._diagnose.faults.suspicions import Sign, Suspected
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps
from ddp_notebook._taps.waits import waits

_STEPS = 4
_IN_PLACE = ("all_reduce", "broadcast", "reduce")


class Misuses(Listener):
    name = "misused-collective"

    def __init__(self) -> None:
        self._started: Suspected | None = None  # the latest call, if it is asynchronous
        self._into: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # the memory that it writes
        self._steps = 0
        self._told: set[Sign] = set()

    @run.cell_began.hear
    def _begin_again(self) -> None:
        self._started, self._steps, self._told = None, 0, set()
        self.wake()

    @collectives.exchanging.hear
    def _on_exchange(self, exchange: CollectiveCall) -> None:
        primitive, self._started = exchange.primitive, None
        if primitive in _IN_PLACE and any(map(_has_gaps, exchange.given)):
            self._tell(_suspect("gaps", exchange))
        if primitive in ("all_gather", "gather", "all_to_all"):
            addresses = [each.data_ptr() for each in exchange.received if is_plain(each) and each.numel()]
            if len(set(addresses)) < len(addresses) and all(addresses):
                self._tell(_suspect("aliased", exchange))
        is_async = exchange.arguments.get("async_op", True)  # the dispatcher leaves out what has its default
        if self._steps < _STEPS and is_async and primitive not in ("barrier", "send", "recv"):
            self._started = _suspect("unawaited", exchange)
            self._into = weakref.WeakSet(each.untyped_storage() for each in exchange.received if is_plain(each))

    @steps.after.hear
    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer may wait inside its step, so a handle that is kept is judged only now."""
        if self._started and waits.is_latest_unheeded:
            gradients = (p.grad for group in optimizer.param_groups for p in group["params"] if p.is_leaf)
            if any(each is not None and is_plain(each) and each.untyped_storage() in self._into for each in gradients):
                self._tell(self._started)
        self._started, self._steps = None, self._steps + 1
        if self._steps == _STEPS:
            self.rest(collectives.exchanging, run.cell_began)

    @backward.beginning.hear
    def _on_backward(self, losses: Sequence[object]) -> None:
        self._started = None

    @steps.before.hear
    def _on_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._started and waits.is_latest_abandoned:
            self._tell(self._started)

    def _tell(self, event: Suspected) -> None:
        if event.sign not in self._told:
            self._told.add(event.sign)
            outbox.post(event)


def _suspect(sign: Sign, exchange: CollectiveCall) -> Suspected:
    return Suspected(sign, 0, (exchange.name,), 1, (threads.site(exchange.stack),))


def _has_gaps(tensor: torch.Tensor) -> bool:
    """A transposed tensor has none."""
    if not is_plain(tensor) or not tensor.is_cpu or tensor.is_contiguous():
        return False
    return not tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()
