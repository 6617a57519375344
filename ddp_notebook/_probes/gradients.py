"""Follows one DDP model's backward passes: which parameters got a gradient, how often, and whether it was finite."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from ddp_notebook._diagnose.faults.non_finite import NonFinite
from ddp_notebook._diagnose.faults.reduction import ReadyTwice, Unused
from ddp_notebook._internals import torch_distributed
from ddp_notebook._probes import backlog, callers, definitions, digests, seams
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import Meeting
from ddp_notebook._stacks import threads

PROBE = "gradient"
_MAX_SUMS = 50_000  # micro-batches add to them until a step
_ALL_FINITE: Reading[NonFinite | None] = Reading((), lambda: None)
_ticks = itertools.count(1)


class Gradients:
    def __init__(
        self,
        model: Meeting,
        module: torch.nn.Module,
        parameters: Mapping[str, torch.Tensor],
        on_backward: Callable[[], object],
    ) -> None:
        self._model, self._module, self._parameters, self._on_backward = model, module, parameters, on_backward
        self.step = 1  # the optimizer step that the gradients are for
        self.reductions = 0
        self.unreduced: Literal["", "no_sync", "bypassed"] = ""
        self.backward_site = 0
        self.is_fresh = False  # there was a backward pass since the last step
        self.latest = (0, "")  # when the last gradient came, among those of all models, and whose it was
        self._expecting: Literal["", "all", "any", "local"] = ""
        self._in_pass = self._reported_unused = self._reported_twice = False
        self._ready: set[str] = set()
        self._sums: list[tuple[str, torch.Tensor]] = []
        self._inputs: object = None
        self._nodes = [torch_distributed.gradient_node(parameter) for parameter in parameters.values()]
        self._handles = [
            node.register_prehook(self._hook(name)) for name, node in zip(parameters, self._nodes, strict=True)
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._nodes, self._inputs = [], None  # torch will not swap a parameter whose node is alive

    def on_forward(self, ddp: Any, inputs: object) -> None:
        if not self.unreduced:
            self._sums.clear()  # of a step that a scaler or the user skipped
        if not ddp.require_backward_grad_sync:
            self._expecting = "local"
        else:
            self._expecting = "any" if torch_distributed.reduces_on_its_own_terms(ddp) else "all"
        self._inputs, self._in_pass = inputs, False
        self._ready.clear()

    def on_step(self) -> None:
        self.step += 1
        self.is_fresh = self._in_pass = False
        self._inputs = None
        self._sums.clear()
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

    def non_finite(self, *, applied: bool) -> Reading[NonFinite | None]:
        """This rank's own gradients since the last step that were not finite before they were reduced."""
        if not self._sums:
            return _ALL_FINITE
        by_device: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
        for name, total in self._sums:
            by_device.setdefault(total.device, []).append((name, total))
        stacks = [
            ([name for name, _ in sums], torch.stack([total for _, total in sums])) for sums in by_device.values()
        ]
        fed = [leaf for leaf in digests.leaves(self._inputs) if isinstance(leaf, torch.Tensor)]
        nans = [tensor.isnan().any() for tensor in fed if digests.is_plain(tensor) and tensor.is_floating_point()]
        step, site = self.step, self.backward_site

        def read() -> NonFinite | None:
            totals = (pair for names, stack in stacks for pair in zip(names, stack.tolist(), strict=True))
            names = tuple(dict.fromkeys(name for name, total in totals if not math.isfinite(total)))
            return (
                NonFinite(self._model, step, names, site, "input" if any(nans) else "gradient", applied)
                if names
                else None
            )

        return Reading((stack for _, stack in stacks), read)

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
        if gradient is not None and len(self._sums) < _MAX_SUMS and not (dtype := gradient.dtype).is_complex:
            if not backlog.may_compute_on(gradient):
                return
            values = torch_distributed.sparse_values(gradient) if gradient.is_sparse else gradient
            values = values.detach() if values.requires_grad else values
            total = values.sum(dtype=torch.float32) if dtype.itemsize < 4 else values.sum()
            # A GPU's sums are read later, so that it is not made to wait for each parameter.
            if not total.is_cpu or not math.isfinite(total.item()):
                self._sums.append((name, total))

    def _begin_pass(self) -> None:
        self._in_pass = self.is_fresh = True
        self.backward_site = callers.backward_site()
        self.unreduced = "no_sync" if self._expecting == "local" else "" if self._expecting else "bypassed"
        self.reductions += not self.unreduced
        self._on_backward()
