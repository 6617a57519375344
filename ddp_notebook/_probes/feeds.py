"""Reports what the first passes are fed: the model's inputs, and the noise that was drawn for them."""

import collections
import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.feeding import Fed
from ddp_notebook._internals import torch_distributed, torch_modules
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._parallelisms import training
from ddp_notebook._parallelisms.base import Model
from ddp_notebook._probes import backlog, digests
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.layers import Layers
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._stacks import threads
from ddp_notebook._taps import listeners
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.batches import batches
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.draws import draws
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_PASSES, _MOST_DRAWS, _MOST_INPUTS = 8, 64, 8
Shape = tuple[int, ...]


class Feeds(Listener):
    name = "feed"

    def __init__(self) -> None:
        self._layers = listeners.the(Layers)
        self._number, self._site, self._is_shared = 0, 0, False
        self._model: CallId | None = None
        self._inputs: list[Reading[int]] = []
        self._shapes: set[Shape] = set()
        self._weights: set[Shape] = set()
        self._draws: collections.deque[tuple[tuple[frames.Place, ...], Shape, torch.Tensor]] = collections.deque(
            maxlen=_MOST_DRAWS
        )

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), self._layers, batches]

    @run.cell_began.hear
    def _begin_again(self) -> None:
        self._number = 0
        self.wake()
        if not forward.is_in_pass:
            self._forget_the_pass()

    def _forget_the_pass(self) -> None:
        self._model, self._inputs, self._shapes, self._is_shared = None, [], set(), False
        self._draws.clear()

    @training.fed.hear
    def _on_model(self, model: Model, module: nn.Module, inputs: object) -> None:
        if len(self._inputs) >= _MOST_INPUTS:
            return
        if self._model is None:
            self._model, self._site = model.data, threads.site()
        self._inputs.append(digests.of_batch(inputs))
        tensors = [leaf for leaf in digests.leaves(inputs) if isinstance(leaf, torch.Tensor) and not leaf.is_nested]
        self._shapes |= {tuple(tensor.shape) for tensor in tensors if tensor.dim()}
        if not self._number:
            self._weights |= {tuple(p.shape) for p in module.parameters() if not nn.parameter.is_lazy(p)}

    @backward.beginning.hear
    def _on_backward(self, losses: Sequence[object]) -> None:
        if (model := self._model) is None:
            return
        self._number += 1
        inputs, own = self._inputs, self._layers.determined()
        ranks, times = len(model[0].members), collections.Counter(places for places, *_ in self._draws)
        noise = [
            (threads.site_of(places), Reading([total], total.item))
            for places, shape, total in self._draws
            if times[places] % ranks and self._is_for_the_batch(shape, ranks)
        ]
        details: dict[str, Any] = {"partners": tuple(sorted(training.partners)), "is_shared": self._is_shared}
        head = model, self._number, self._site, torch.initial_seed(), batches.count > 0

        def tell() -> None:
            drawn = tuple((site, total.value) for site, total in noise)
            outbox.post(Fed(*head, tuple(each.value for each in inputs), own.value, drawn, **details))

        backlog.after([*inputs, own, *(total for _, total in noise)], self, tell)
        self._forget_the_pass()
        if self._number == _PASSES:
            self.rest(run.cell_began)

    @steps.after.hear
    def _on_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not forward.is_in_pass:
            self._draws.clear()  # noise for gradients or weights must be equal

    def _is_for_the_batch(self, shape: Shape, ranks: int) -> bool:
        """It has a row for each sample, and is no whole from which each rank cuts its input."""
        if not any(shape[0] == fed[0] for fed in self._shapes):
            return False
        is_whole = any(math.prod(shape) == ranks * math.prod(fed) for fed in self._shapes if len(fed) > 1)
        return shape in self._shapes or not (is_whole or shape in self._weights)

    @draws.drawn.hear
    def _on_draw(self, drawn: torch.Tensor, distribution: str, is_default: bool) -> None:
        if not is_default or distribution not in ("normal", "uniform", "bernoulli"):
            return
        if batches.current or threading.current_thread() is not threading.main_thread():
            return
        if torch_distributed.in_backward() or torch_modules.is_transformed() or isinstance(drawn, nn.Parameter):
            return
        if not is_plain(drawn) or drawn.numel() < 2 or drawn.is_complex() or not backlog.may_compute_on(drawn):
            return
        # Inside a layer, a mask is dropout by another name. One number for each sample may be a diffusion's time.
        if forward.running and distribution != "normal" and (distribution == "bernoulli" or drawn.dim() > 1):
            return
        # Masks with as many ones are common, so a mask's elements are weighed by their places.
        flat = drawn.detach().reshape(-1)[:4096].float()
        if (total := digests.total(flat.cumsum(0))) is not None:
            self._draws.append((frames.current_places(), tuple(drawn.shape), total))

    @collectives.exchanging.hear
    def _on_exchange(self, exchange: CollectiveCall) -> None:
        if exchange.primitive in ("broadcast", "scatter") and (self._number or self._draws):
            self._is_shared |= any(tensor.numel() > 1 for tensor in exchange.given)
