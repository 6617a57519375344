"""Tells of a rank that trained, and exchanged no tensor with its peers."""

from torch.optim import Optimizer

from ddp_notebook._diagnose.faults.separate_copies import Alone
from ddp_notebook._internals import torch_tensors
from ddp_notebook._parallelisms.unwrapped import has_peers
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps


class Copies(Listener):
    name = "separate-copies"
    _site: int | None = None  # of the first step

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), collectives]

    @steps.before.hear
    def _on_step(self, optimizer: Optimizer) -> None:
        if self._site is None and not collectives.has_exchanged and has_peers():
            trained = (parameter for group in optimizer.param_groups for parameter in group["params"])
            # Processes that share their parameters' memory, as in Hogwild, need no collective.
            if not any(torch_tensors.is_plain(p) and p.is_cpu and p.is_shared() for p in trained):
                self._site = threads.site()

    @run.ended.hear
    def _on_end(self, failed: bool) -> None:
        if self._site is not None and not failed and not collectives.has_exchanged:
            outbox.post(Alone(self._site))
        self._site = None
