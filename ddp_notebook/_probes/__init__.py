"""The probes of `watch=True`."""

import contextlib
from collections.abc import Sequence
from typing import cast

from ddp_notebook._probes import backlog, seams
from ddp_notebook._probes.base import P, Probe
from ddp_notebook._probes.clock import Clock
from ddp_notebook._probes.collectives import Collectives
from ddp_notebook._probes.copies import Copies
from ddp_notebook._probes.landings import Landings
from ddp_notebook._probes.loaders import Loaders
from ddp_notebook._probes.models import Models
from ddp_notebook._probes.optimizers import Optimizers
from ddp_notebook._probes.waits import Waits
from ddp_notebook._protocol import outbox

PROBES: tuple[type[Probe], ...] = (Collectives, Models, Loaders, Optimizers, Copies, Landings)


class Probes:
    """Installs the probes, and those that they need. One that fails stands down, and the training goes on."""

    def __init__(self, kinds: Sequence[type[Probe]] = PROBES) -> None:
        self.clock = Clock()
        self.waits = Waits(self.clock)
        self._built: dict[type[Probe], Probe] = {}
        for kind in kinds:
            self.probe(kind)
        for probe in self._built.values():
            seams.guarded(probe.name)(probe.install)()

    def probe(self, kind: type[P]) -> P:
        if kind not in self._built:
            self._built[kind] = kind(self)
        return cast(P, self._built[kind])

    def finish(self, *, failed: bool) -> None:
        # A GPU on which a kernel has failed can be read no more.
        with contextlib.suppress(RuntimeError) if failed else contextlib.nullcontext():
            for probe in self._built.values():
                seams.guarded(probe.name)(probe.finish)(failed=failed)
            backlog.clear()
        outbox.send()
