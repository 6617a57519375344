"""Reports how far a rank has got."""

from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Called, Counted, Destroying
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import EVERY_STEP_UNTIL, steps


class StepCount(Listener):
    """It also runs under `watch=False`."""

    name = "step-counting"

    @steps.counted.hear
    def _on_step(self) -> None:
        (outbox.send if steps.count <= EVERY_STEP_UNTIL else outbox.post)(Counted(steps.count))


class CollectiveCalls(Listener):
    name = "collective"

    @collectives.entering.hear
    def _on_call(self, call: Called | Destroying) -> None:
        outbox.send(call)
