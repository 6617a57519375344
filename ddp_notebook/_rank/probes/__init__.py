"""The probes of `watch=True`. They only read: none changes a tensor, draws a random number or adds a collective."""

from collections.abc import Callable

from ddp_notebook._rank import outbox, seams
from ddp_notebook._rank.probes import collectives, loaders, models, optimizers
from ddp_notebook._rank.probes.clock import Clock
from ddp_notebook._rank.probes.waits import Waits


class Probes:
    def __init__(self) -> None:
        clock = Clock()
        self.waits = Waits(clock)
        self._loaders = loaders.Loaders(clock)
        self._models = models.Models(self._loaders)
        self._collectives = collectives.Collectives(self.waits, self._models)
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

    def finish(self, *, failed: bool) -> None:
        self._models.finish(failed=failed)
        self._loaders.finish()
        if self._optimizers.stepped and not failed and self._collectives.saw_no_exchange():
            outbox.note(
                "No gradients were exchanged, so each rank trained a copy of its own. Wrap the model in "
                "DistributedDataParallel, or give a Trainer that is built in the function devices=world_size."
            )
        outbox.send()
