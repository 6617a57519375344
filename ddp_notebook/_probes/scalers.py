"""Reports a run that ends in skipped steps. Finite weights then prove nothing, since they are not being trained."""

import functools
import math
from collections.abc import Sequence

import torch

from ddp_notebook._diagnose.faults.non_finite import NonFinite
from ddp_notebook._parallelisms import training
from ddp_notebook._probes import backlog
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.layers import Layers
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import calls, channels, listeners
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_MANY = 8  # steps in a row; a scaler that is finding its scale may skip fewer at any time
_MOST_LOSSES = 256


class Scalers(Listener):
    name = "scaler"

    def __init__(self) -> None:
        self._layers = listeners.the(Layers)
        # Since the last step. What backward got counts only where no GradScaler was seen, as under DeepSpeed.
        self._unscaled: list[torch.Tensor] = []
        self._losses: list[torch.Tensor] = []
        self._skipped = self._broken = 0  # the latest steps in a row, and those of them whose loss was not finite
        self._has_stepped = self._has_a_scaler = False
        self._first: NonFinite | None = None

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), self._layers, training]

    @calls.loss_scaled.hear
    def _on_loss(self, scaled: object, scaler: object, loss: object) -> None:
        _keep(loss, self._unscaled)

    @backward.beginning.hear
    def _on_backward(self, losses: Sequence[object]) -> None:
        if not self._unscaled:
            _keep(losses[0], self._losses)

    @steps.scaled.hear
    def _on_scaled(self, scaler: object, is_skipped: bool | torch.Tensor) -> None:
        if not self._has_a_scaler:
            self._has_a_scaler = True
            self.wake()
        skipped = Reading([is_skipped] if isinstance(is_skipped, torch.Tensor) else [], lambda: bool(is_skipped))
        if not skipped.is_pending and not skipped.value:
            return self._count(is_skipped=False)
        losses, culprit = list(self._unscaled or self._losses), self._layers.culprit()
        site = next((model.backward_site for model in training.models()), 0) or threads.site()
        event = functools.partial(NonFinite, channels.of_this_rank(), steps.total, (), site, "skipped")

        def tell() -> None:
            self._count(is_skipped=skipped.value)
            if skipped.value and not all(math.isfinite(loss.item()) for loss in losses):
                self._broken, self._first = self._broken + 1, self._first or event(layer=culprit.value)

        return backlog.after([skipped], self, tell)

    def _count(self, *, is_skipped: bool) -> None:
        self._skipped += 1
        if not is_skipped:
            self._skipped, self._broken, self._first, self._has_stepped = 0, 0, None, True

    @steps.counted.hear
    def _on_step(self) -> None:
        self._unscaled.clear()
        self._losses.clear()
        if not self._has_a_scaler:
            self.rest(steps.scaled, run.cell_began)

    @run.cell_began.hear
    def _on_cell(self) -> None:
        self.wake()

    @run.ended.hear
    def _on_end(self, failed: bool) -> None:
        backlog.clear()
        if failed or not self._skipped or (self._has_stepped and self._skipped < _MANY):
            return
        if self._first and 2 * self._broken >= self._skipped:
            outbox.post(self._first)
        else:
            which = f"each of the last {self._skipped} steps" if self._has_stepped else "every step"
            outbox.unwatched(
                f"The gradient scaler skipped {which}, so no update of the weights was watched. Run more steps, or "
                "start it from a lower init_scale."
            )
        self._skipped, self._broken, self._first = 0, 0, None


def _keep(loss: object, kept: list[torch.Tensor]) -> None:
    if len(kept) < _MOST_LOSSES and type(loss) is torch.Tensor and not loss.dim():
        kept.append(loss.detach())
