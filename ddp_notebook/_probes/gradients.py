"""Follows a model's own gradients from one step to the next, to see whether they were finite before any exchange."""

import math

import torch

from ddp_notebook._diagnose.faults.non_finite import NonFinite
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._parallelisms.base import Model
from ddp_notebook._parallelisms.by_hand import by_hand
from ddp_notebook._probes import digests
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.layers import Layers
from ddp_notebook._protocol import outbox

_MAX_SUMS = 50_000  # micro-batches add to them until a step
_ALL_FINITE: Reading[NonFinite | None] = Reading((), lambda: None)


class Gradients:
    def __init__(self, model: Model, layers: Layers) -> None:
        self._model, self._layers = model, layers
        self._sums: list[tuple[str, torch.Tensor]] = []
        self._inputs: object = None

    def on_inputs(self, inputs: object) -> None:
        if not self._model.unreduced:
            self._sums.clear()  # of a step that a scaler or the user skipped
        self._inputs = inputs

    def forget(self) -> None:
        self._inputs = None
        self._sums.clear()

    def add_together(self, flat: torch.Tensor) -> None:
        """Several, on the CPU. Only if their sum is not finite are they looked at one by one."""
        if (total := digests.total(flat)) is not None and not math.isfinite(total.item()):
            for name, parameter in reversed(list(self._model.synced.items())):
                if parameter.grad is not None:
                    self.add(name, parameter.grad)

    def add(self, name: str, gradient: torch.Tensor) -> None:
        total = digests.total(gradient) if len(self._sums) < _MAX_SUMS else None
        # A GPU's sums are read later, so that it is not made to wait for each parameter.
        if total is not None and (not total.is_cpu or not math.isfinite(total.item())):
            self._sums.append((name, total))

    def are_known_finite(self) -> bool:
        return self.non_finite(applied=True) is _ALL_FINITE

    def report_unapplied(self) -> None:
        if event := self.non_finite(applied=False).value:
            outbox.post(event)

    def non_finite(self, *, applied: bool) -> Reading[NonFinite | None]:
        """What was not finite on this rank since the last step, before the gradients were reduced."""
        layer = self._layers.culprit()
        if not self._sums and not layer.is_pending and layer.value is None:
            return _ALL_FINITE
        by_device: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
        for name, total in self._sums:
            by_device.setdefault(total.device, []).append((name, total))
        stacks = [
            ([name for name, _ in sums], torch.stack([total for _, total in sums])) for sums in by_device.values()
        ]
        fed = [leaf for leaf in digests.leaves(self._inputs) if isinstance(leaf, torch.Tensor)]
        nans = [tensor.isnan().any() for tensor in fed if is_plain(tensor) and tensor.is_floating_point()]
        borders = {("output gradient", False)} if by_hand.has_messages else set()
        borders |= {("input", True)} if any(map(by_hand.was_received, fed)) else set()
        key, step, site = self._model.key, self._model.step, self._model.backward_site

        def read() -> NonFinite | None:
            totals = (pair for names, stack in stacks for pair in zip(names, stack.tolist(), strict=True))
            names = tuple(dict.fromkeys(name for name, total in totals if not math.isfinite(total)))
            if not names and layer.value is None:
                return None
            first = layer.value
            is_received = first is not None and (first.what, first.position == 0) in borders
            return NonFinite(key, step, names, site, "input" if any(nans) else "gradient", applied, first, is_received)

        return Reading((stack for _, stack in stacks), read, after=layer)
