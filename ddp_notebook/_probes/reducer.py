"""Follows one DDP model's backward passes: which parameters got a gradient, and how often."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from ddp_notebook._diagnose.faults.reduction import ReadyTwice, Unused
from ddp_notebook._internals import torch_distributed
from ddp_notebook._probes import definitions, seams
from ddp_notebook._probes.gradients import Gradients
from ddp_notebook._probes.layers import Layers
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._stacks import threads

PROBE = "gradient"
_ticks = itertools.count(1)


class Reduced(Gradients):
    def __init__(
        self,
        model: CallId,
        module: torch.nn.Module,
        parameters: Mapping[str, torch.Tensor],
        layers: Layers,
        on_pass: Callable[[], object],
    ) -> None:
        super().__init__(model, layers)
        self._module, self._parameters, self._on_pass = module, parameters, on_pass
        self.latest = (0, "")  # when the last gradient came, among those of all models, and whose it was
        self._expecting: Literal["", "all", "any", "local"] = ""
        self._in_pass = self._reported_unused = self._reported_twice = False
        self._ready: set[str] = set()
        self._nodes = [torch_distributed.gradient_node(parameter) for parameter in parameters.values()]
        self._handles = [
            node.register_prehook(self._hook(name)) for name, node in zip(parameters, self._nodes, strict=True)
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._nodes, self._inputs = [], None  # torch will not swap a parameter whose node is alive

    def on_forward(self, ddp: Any, inputs: object) -> None:
        self.on_inputs(inputs)
        if not ddp.require_backward_grad_sync:
            self._expecting = "local"
        else:
            self._expecting = "any" if torch_distributed.reduces_on_its_own_terms(ddp) else "all"
        self._in_pass = False
        self._ready.clear()

    def on_step(self) -> None:
        super().on_step()
        self._in_pass = False
        if self._ready and not self._reported_unused:
            self._expecting = ""

    def settle(self) -> None:
        """Called once backward is over, for all that we can tell."""
        if self._expecting == "all" and 0 < len(self._ready) < len(self._parameters) and not self._reported_unused:
            self._reported_unused = True
            names = tuple(name for name in self._parameters if name not in self._ready)
            frozen = not any(self._parameters[name].requires_grad for name in names)
            places = definitions.of_parameters(self._module, names)
            outbox.send(Unused(self._model, self.step, names, self.backward_site, places, frozen))

    def blame_latest(self) -> None:
        """For a failed backward pass. DDP also counts a parameter as ready when it takes it for unused."""
        if self._in_pass and self._expecting == "any" and not self._reported_twice:
            outbox.post(ReadyTwice((self.latest[1],), self.backward_site, taken_for_unused=True))

    def _hook(self, name: str) -> Callable[..., Any]:
        def on_gradient(gradients: tuple[torch.Tensor | None, ...]) -> None:
            self._observe(name, gradients[0])

        return torch_distributed.untraced_callback(on_gradient)

    @seams.guarded(PROBE)
    def _observe(self, name: str, gradient: torch.Tensor | None) -> None:
        if not self._in_pass:
            self._begin_pass()
        if name in self._ready and self._expecting in ("all", "any") and not self._reported_twice:
            self._reported_twice = True
            outbox.send(ReadyTwice((name,), threads.site()))
        self._ready.add(name)
        self.latest = next(_ticks), name
        if self._reported_unused and len(self._ready) == len(self._parameters):
            self._reported_unused = False  # a second backward pass reached the rest
            outbox.post(Unused(self._model, self.step, (), 0))
        if gradient is not None:
            self.add(name, gradient)

    def _begin_pass(self) -> None:
        self._in_pass = True
        self.on_backward()
        self.unreduced = "no_sync" if self._expecting == "local" else "" if self._expecting else "bypassed"
        self.reductions += not self.unreduced
        self._on_pass()
