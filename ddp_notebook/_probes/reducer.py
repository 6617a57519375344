"""Reports what DDP's reducer will refuse: models that differ, and parameters with no gradient or with two."""

import itertools
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from ddp_notebook._diagnose.faults.model_mismatch import Slot, Wrapped
from ddp_notebook._diagnose.faults.reduction import ReadyTwice, Unused
from ddp_notebook._diagnose.faults.suspicions import Suspected
from ddp_notebook._internals import torch_distributed
from ddp_notebook._parallelisms import ddp, training
from ddp_notebook._parallelisms.base import Share
from ddp_notebook._parallelisms.ddp import Ddp, DdpModel
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._stacks import threads
from ddp_notebook._taps import definitions, listeners, signatures
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run


class Reducer(Listener):
    name = "reducer"

    def __init__(self) -> None:
        self._told_twice: set[CallId] = set()
        self._has_told_of_no_sync = False

    @ddp.wrapping.hear
    def _on_wrapping(self, key: CallId, module: nn.Module, syncs_buffers: bool) -> None:
        ignored = torch_distributed.ignored_names(module)
        held = [(n, p, "parameter" if p.requires_grad else "frozen parameter") for n, p in module.named_parameters()]
        slots = [
            Slot(name, signatures.describe(tensor), role)  # type: ignore[arg-type]
            for name, tensor, role in (*held, *((n, b, "buffer") for n, b in module.named_buffers() if syncs_buffers))
            if name not in ignored and not nn.parameter.is_lazy(tensor)
        ]
        stateless = tuple((name, repr(layer)) for name, layer in module.named_modules() if _is_stateless(layer))
        outbox.send(Wrapped(key, tuple(slots), threads.site(), stateless))

    @ddp.settling.hear
    def _settle(self, model: DdpModel) -> None:
        if model.expects == "all" and 0 < len(model.ready) < len(model.synced) and not model.is_incomplete:
            model.is_incomplete = True
            names = tuple(name for name in model.synced if name not in model.ready)
            frozen = not any(model.synced[name].requires_grad for name in names)
            places = definitions.of_parameters(model.module, names)
            outbox.send(Unused(model.key, model.step, names, model.backward_site, places, frozen))

    @ddp.ready_again.hear
    def _on_gradient(self, model: DdpModel, name: str) -> None:
        if name in model.ready and model.expects in ("all", "any") and model.key not in self._told_twice:
            self._told_twice.add(model.key)
            outbox.send(ReadyTwice((name,), threads.site()))
        if model.is_incomplete and len(model.ready) + (name not in model.ready) == len(model.synced):
            model.is_incomplete = False  # a second backward pass reached the rest
            outbox.post(Unused(model.key, model.step, (), 0))

    @ddp.ignoring_no_sync.hear
    def _on_needless_reduction(self, model: DdpModel) -> None:
        if not self._has_told_of_no_sync:
            self._has_told_of_no_sync = True
            outbox.post(Suspected("synced", 0, (type(model.module).__name__,), 1, (model.backward_site,)))

    @run.cell_began.hear
    def _begin_again(self) -> None:
        self._has_told_of_no_sync = False

    @training.stepped.hear
    def _on_step(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        for share in shares:
            if isinstance(share.model, DdpModel):
                self._settle(share.model)

    @collectives.exchanging.hear
    def _on_collective(self, collective: CollectiveCall) -> None:
        if not torch_distributed.in_backward():
            self._settle_all()

    @run.ended.hear
    def _on_end(self, failed: bool) -> None:
        if not failed:
            self._settle_all()
        # DDP also counts a parameter as ready when it takes it for unused.
        elif (model := listeners.the(Ddp).latest()) and model.is_in_pass and model.expects == "any":  # noqa: SIM102
            if model.key not in self._told_twice and model.ready:
                outbox.post(ReadyTwice(tuple(model.ready)[-1:], model.backward_site, taken_for_unused=True))

    def _settle_all(self) -> None:
        for model in training.models():
            if isinstance(model, DdpModel):
                self._settle(model)


def _is_stateless(layer: nn.Module) -> bool:
    """One of torch's own, whose `repr` gives its settings and nothing else."""
    parts = itertools.chain(layer.children(), layer.parameters(), layer.buffers())
    return type(layer).__module__.startswith("torch.nn.modules.") and next(parts, None) is None
