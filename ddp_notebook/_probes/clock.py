"""Splits each optimizer step's time into data, waiting for peers, and the rest, which is compute."""

import time

from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Stepped


class Clock:
    def __init__(self) -> None:
        self.data = self.waiting = 0.0
        self.steps = 0
        self._since = time.perf_counter()

    def restart(self) -> None:
        self.data = self.waiting = 0.0
        self._since = time.perf_counter()

    def step(self) -> None:
        compute = max(time.perf_counter() - self._since - self.data - self.waiting, 0.0)
        outbox.post(Stepped(round(self.data, 6), round(compute, 6), round(self.waiting, 6)))
        self.steps += 1
        self.restart()
