"""Splits each step's time into data, waiting for peers, and the rest, which is compute."""

import time

from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Stepped
from ddp_notebook._taps.batches import batches
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps
from ddp_notebook._taps.waits import waits


class Clock(Listener):
    name = "timing"

    def __init__(self) -> None:
        self._since = time.perf_counter()

    @steps.counted.hear
    def _on_step(self) -> None:
        data, waiting = batches.seconds, waits.seconds
        compute = max(time.perf_counter() - self._since - data - waiting, 0.0)
        outbox.post(Stepped(round(data, 6), round(compute, 6), round(waiting, 6)))
        self._restart()

    @run.cell_began.hear
    def _restart(self) -> None:
        batches.seconds = waits.seconds = 0.0
        self._since = time.perf_counter()
