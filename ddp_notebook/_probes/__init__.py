"""The probes of `watch=True`. They only read: none changes a tensor, draws a random number or adds a collective."""

import contextlib
from collections.abc import Callable

from ddp_notebook._probes import collectives, loaders, models, optimizers, seams
from ddp_notebook._probes.clock import Clock
from ddp_notebook._probes.waits import Waits
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Alone


class Probes:
    def __init__(self) -> None:
        clock = Clock()
        self.waits = Waits(clock)
        self._loaders = loaders.Loaders(clock)
        self._models = models.Models(self._loaders)
        self._collectives = collectives.Collectives(self.waits, self._models, self._round)
        self._optimizers = optimizers.Optimizers(self._models, clock)
        installers: dict[str, Callable[[], None]] = {
            collectives.PROBE: self._collectives.install,
            models.PROBE: self._models.install,
            loaders.PROBE: self._loaders.install,
        }
        for probe, install in installers.items():
            try:
                install()
            except (AttributeError, RuntimeError, TypeError) as error:
                seams.stand_down(probe, f"this version of torch lacks what it needs ({error})")
        self._optimizers.install()

    @property
    def batches(self) -> int:
        return self._loaders.batches

    def after_returning(self, size: int) -> contextlib.AbstractContextManager[None]:
        return self._collectives.after_returning(size)

    def _round(self) -> int:
        return 1 + self._optimizers.steps + sum(model.gradients.latest[0] for model in self._models.living())

    def finish(self, *, failed: bool) -> None:
        self._models.finish(failed=failed)
        self._loaders.finish()
        if self._optimizers.own_copy_at is not None and not failed and self._collectives.saw_no_exchange():
            outbox.post(Alone(self._optimizers.own_copy_at))
        outbox.send()
