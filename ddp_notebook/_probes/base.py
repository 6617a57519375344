"""What every probe is. A probe only reads: it changes no result, draws no random number and adds no collective."""

from typing import Protocol, TypeVar

from ddp_notebook._probes.clock import Clock
from ddp_notebook._probes.waits import Waits

P = TypeVar("P", bound="Probe")


class Watch(Protocol):
    """What the probes of one rank share."""

    clock: Clock
    waits: Waits
    limit: int | None  # the steps after which the trial ends

    def probe(self, kind: type[P]) -> P:
        """Another probe, whose knowledge this one needs."""


class Probe:
    """It keeps none of the user's objects alive. Each method that a hook calls is `seams.guarded` by its `name`."""

    name: str

    def __init__(self, watch: Watch) -> None:
        pass

    def install(self) -> None:
        """Called before the user's code runs."""

    def finish(self, *, failed: bool) -> None:
        """Called once the user's code has ended."""

    def rest(self, *, failed: bool) -> None:
        """Called in its place when a live rank's cell has ended."""
        self.finish(failed=failed)

    def begin_again(self) -> None:
        """Called before a live rank's cell, which is watched as closely as the start of a trial."""

    def forget_groups(self) -> None:
        """A live rank gives up its process groups."""
