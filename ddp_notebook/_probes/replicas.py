"""Follows the weights and the gradients of every model, however it is trained in parallel."""

import weakref
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from ddp_notebook._parallelisms import training
from ddp_notebook._parallelisms.base import Model, Share
from ddp_notebook._probes import backlog
from ddp_notebook._probes.gradients import Gradients
from ddp_notebook._probes.layers import Layers
from ddp_notebook._probes.replica import Replica, WeightStream
from ddp_notebook._taps import listeners
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run


class Replicas(Listener):
    name = "replica"

    def __init__(self) -> None:
        self._layers = listeners.the(Layers)
        self._replicas: dict[Model, Replica] = {}
        self._streams: weakref.WeakKeyDictionary[Optimizer, list[tuple[Replica, WeightStream]]]
        self._streams = weakref.WeakKeyDictionary()

    @training.found.hear
    def _on_found(self, model: Model) -> None:
        self._replicas[model] = Replica(self, model, Gradients(model, self._layers))

    @training.running.hear
    def _on_forward(self, model: Model, inputs: object) -> None:
        replica = self._replicas[model]
        replica.on_forward()
        replica.gradients.on_inputs(inputs)

    @training.gradient.hear
    def _on_gradient(self, model: Model, name: str, gradient: torch.Tensor) -> None:
        self._replicas[model].gradients.add(name, gradient)

    @training.gradients.hear
    def _on_gradients(self, model: Model, flat: torch.Tensor) -> None:
        self._replicas[model].gradients.add_together(flat)

    @training.planned.hear
    def _on_plan(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        self._streams[optimizer] = [(replica := self._replicas[each.model], replica.stream(each)) for each in shares]

    @training.stepping.hear
    def _before_step(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        for replica, stream in self._streams[optimizer]:
            replica.before_step(stream)

    @training.stepped.hear
    def _after_step(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        for replica, stream in self._streams.get(optimizer, ()):
            replica.on_step(stream, optimizer)

    @training.updated.hear
    def _on_update(self, model: Model) -> None:
        if replica := self._replicas.get(model):
            replica.gradients.forget()

    @training.released.hear
    def _on_release(self, model: Model) -> None:
        replica = self._replicas.pop(model)
        replica.gradients.forget()
        replica.finish()

    @run.ended.hear
    def _on_end(self, failed: bool) -> None:
        backlog.clear()
        for replica in list(self._replicas.values()):
            replica.tell_all_untold()
            if failed:
                replica.gradients.report_unapplied()

    @run.groups_lost.hear
    def _forget_streams(self) -> None:
        self._streams.clear()
