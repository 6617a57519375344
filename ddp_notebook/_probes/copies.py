"""Tells of a rank that trained, and exchanged no tensor with its peers."""

from ddp_notebook._diagnose.faults.separate_copies import Alone
from ddp_notebook._probes.base import Probe, Watch
from ddp_notebook._probes.collectives import Collectives
from ddp_notebook._probes.optimizers import Optimizers
from ddp_notebook._protocol import outbox


class Copies(Probe):
    name = "separate-copies"

    def __init__(self, watch: Watch) -> None:
        self._collectives, self._optimizers = watch.probe(Collectives), watch.probe(Optimizers)

    def finish(self, *, failed: bool) -> None:
        if self._optimizers.own_copy_at is not None and not failed and self._collectives.saw_no_exchange():
            outbox.post(Alone(self._optimizers.own_copy_at))
