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
