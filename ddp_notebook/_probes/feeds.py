"""Reports what the first passes are fed: the model's inputs, and the noise that was drawn for them."""

import collections
import math
import threading
from typing import Any

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.feeding import Fed
from ddp_notebook._internals import torch_distributed, torch_modules
from ddp_notebook._probes import backlog, callers, digests, seams
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.base import Watch
from ddp_notebook._probes.collectives import Collectives
from ddp_notebook._probes.exchanges import Exchange
from ddp_notebook._probes.layers import Layers
from ddp_notebook._probes.loaders import Loaders
from ddp_notebook._probes.passes import Listener
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._stacks import threads

PROBE = "feed"
_PASSES, _MOST_DRAWS, _MOST_INPUTS = 8, 64, 8
Shape = tuple[int, ...]


class Feeds(Listener):
    name = PROBE

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._layers, self._loaders = watch.probe(Layers), watch.probe(Loaders)
        watch.probe(Collectives).hearers.append(self._on_exchange)
        self._number, self._site, self._is_shared = 0, 0, False
        self._model: CallId | None = None
        self._inputs: list[Reading[int]] = []
        self._shapes: set[Shape] = set()
        self._weights: set[Shape] = set()
        self._draws: collections.deque[tuple[tuple[frames.Place, ...], Shape, torch.Tensor]] = collections.deque(
            maxlen=_MOST_DRAWS
        )

    def install(self) -> None:
        torch_modules.hear_draws(lambda drawn: self._number < _PASSES and self._on_draw(drawn))

    def begin_again(self) -> None:
        self._number = 0
        if not self._passes.is_in_pass:
            self._forget_the_pass()

    def _forget_the_pass(self) -> None:
        self._model, self._inputs, self._shapes, self._is_shared = None, [], set(), False
        self._draws.clear()

    @seams.guarded(PROBE)
    def on_model(self, model: CallId, module: nn.Module, inputs: object) -> None:
        if self._number >= _PASSES or len(self._inputs) >= _MOST_INPUTS:
            return
        if self._model is None:
            self._model, self._site = model, threads.site()
        self._inputs.append(digests.of_batch(inputs))
        tensors = [leaf for leaf in digests.leaves(inputs) if isinstance(leaf, torch.Tensor) and not leaf.is_nested]
        self._shapes |= {tuple(tensor.shape) for tensor in tensors if tensor.dim()}
        if not self._number:
            self._weights |= {tuple(p.shape) for p in module.parameters() if not nn.parameter.is_lazy(p)}

    @seams.guarded(PROBE)
    def on_backward(self, loss: object) -> None:
        if (model := self._model) is None:
            return
        self._number += 1
        inputs, own = self._inputs, self._layers.determined()
        ranks, times = len(model[0].members), collections.Counter(places for places, *_ in self._draws)
        draws = [
            (threads.site_of(places), Reading([total], total.item))
            for places, shape, total in self._draws
            if times[places] % ranks and self._is_for_the_batch(shape, ranks)
        ]
        details: dict[str, Any] = {"partners": tuple(sorted(self._passes.partners)), "is_shared": self._is_shared}
        head = model, self._number, self._site, torch.initial_seed(), self._loaders.batches > 0

        def tell() -> None:
            drawn = tuple((site, total.value) for site, total in draws)
            outbox.post(Fed(*head, tuple(each.value for each in inputs), own.value, drawn, **details))

        backlog.after([*inputs, own, *(total for _, total in draws)], PROBE, tell)
        self._forget_the_pass()

    @seams.guarded(PROBE)
    def on_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._passes.is_in_pass:
            self._draws.clear()  # noise for gradients or weights must be equal

    def _is_for_the_batch(self, shape: Shape, ranks: int) -> bool:
        """It has a row for each sample, and is no whole from which each rank cuts its input."""
        if not any(shape[0] == fed[0] for fed in self._shapes):
            return False
        is_whole = any(math.prod(shape) == ranks * math.prod(fed) for fed in self._shapes if len(fed) > 1)
        return shape in self._shapes or not (is_whole or shape in self._weights)

    @seams.guarded(PROBE)
    def _on_draw(self, drawn: torch.Tensor) -> None:
        if self._loaders.is_fetching or threading.current_thread() is not threading.main_thread():
            return
        if torch_distributed.in_backward() or torch_modules.is_transformed() or isinstance(drawn, nn.Parameter):
            return
        if not digests.is_plain(drawn) or drawn.numel() < 2 or drawn.is_complex() or not backlog.may_compute_on(drawn):
            return
        stack = callers.current()
        kinds = [type(module).__name__ for module in self._passes.running[-1:]]
        names = [frame.f_code.co_name for frame in stack[:3]]
        if any(word in name.lower() for name in (*kinds, *names) for word in ("drop", "stochastic", "init", "reset")):
            return
        # Masks with as many ones are common, so a mask's elements are weighed by their places.
        flat = drawn.detach().reshape(-1)[:4096].float()
        if (total := digests.total(flat.cumsum(0))) is not None:
            self._draws.append((frames.users_places(stack), tuple(drawn.shape), total))

    @seams.guarded(PROBE)
    def _on_exchange(self, exchange: Exchange) -> None:
        if exchange.primitive in ("broadcast", "scatter") and (self._number or self._draws):
            self._is_shared |= any(tensor.numel() > 1 for tensor in exchange.given)
