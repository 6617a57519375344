"""The probes of `watch=True`."""

import contextlib
from collections.abc import Sequence
from typing import cast

from ddp_notebook._probes import backlog, seams
from ddp_notebook._probes.accesses import Accesses
from ddp_notebook._probes.base import P, Probe
from ddp_notebook._probes.clock import Clock
from ddp_notebook._probes.collectives import Collectives
from ddp_notebook._probes.copies import Copies
from ddp_notebook._probes.decisions import Decisions
from ddp_notebook._probes.feeds import Feeds
from ddp_notebook._probes.gathers import Gathers
from ddp_notebook._probes.landings import Landings
from ddp_notebook._probes.layers import Layers
from ddp_notebook._probes.loaders import Loaders
from ddp_notebook._probes.loads import Loads
from ddp_notebook._probes.meshes import Meshes
from ddp_notebook._probes.models import Models
from ddp_notebook._probes.optimizers import Optimizers
from ddp_notebook._probes.orphans import Orphans
from ddp_notebook._probes.passes import Passes
from ddp_notebook._probes.waits import Waits
from ddp_notebook._protocol import outbox

PROBES: tuple[type[Probe], ...] = (
    Collectives,
    Passes,
    Layers,
    Models,
    Meshes,
    Loaders,
    Optimizers,
    Copies,
    Landings,
    Feeds,
    Orphans,
    Loads,
    Gathers,
    Accesses,
    Decisions,
)


class Probes:
    """Installs the probes, and those that they need. One that fails stands down, and the training goes on."""

    def __init__(self, kinds: Sequence[type[Probe]] = PROBES, limit: int | None = None) -> None:
        self.clock, self.limit = Clock(), limit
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

    def finish(self, *, failed: bool, goes_on: bool = False) -> None:
        # A GPU on which a kernel has failed can be read no more.
        with contextlib.suppress(RuntimeError) if failed else contextlib.nullcontext():
            for probe in self._built.values():
                seams.guarded(probe.name)(probe.rest if goes_on else probe.finish)(failed=failed)
            backlog.clear()
        outbox.send()

    def begin_again(self) -> None:
        self.clock.restart()
        for probe in self._built.values():
            probe.begin_again()

    def forget_groups(self) -> None:
        for probe in self._built.values():
            seams.guarded(probe.name)(probe.forget_groups)()
