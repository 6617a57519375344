"""Follows live ranks through one cell."""

import contextlib
import time
from collections.abc import Collection, Sequence

from ddp_notebook import _diagnose
from ddp_notebook._diagnose.state.history import MAX_KEPT
from ddp_notebook._protocol import events
from ddp_notebook._protocol.cells import CellDone, Shown
from ddp_notebook._protocol.wire import Command
from ddp_notebook._results.trial import Outcome
from ddp_notebook._trial.interrupts import Interrupts
from ddp_notebook._trial.link import Link
from ddp_notebook._trial.loop import Loop, Show

SECONDS_TO_STOP = 30.0  # long, since killing a rank costs its variables
_SECONDS_TO_DIE = 2.0


class CellLoop(Loop):
    """To the diagnosis, a rank that has finished the cell, or has no part in it, has exited."""

    def __init__(
        self, links: Sequence[Link], diagnosis: _diagnose.Diagnosis, interrupts: Interrupts, chosen: Collection[int]
    ) -> None:
        size = len(diagnosis.history.ranks)
        super().__init__(links, diagnosis, size, interrupts)
        self.done: dict[int, CellDone] = {}
        self.shown: list[list[Shown]] = [[] for _ in range(size)]
        self.dead: set[int] = set()
        for rank in set(range(size)).difference(chosen):
            self._heard[rank] = self._started[rank] = self._exited[rank] = self._begun
            diagnosis.add(rank, events.Exited(0))

    def run(self, timeout: float | None, show: Show) -> Outcome:
        with contextlib.ExitStack() as locks:
            for link in self._links:
                locks.enter_context(link.reading)
                frames, link.read_ahead, link.last_heard = link.read_ahead or [], [], time.monotonic()
                for frame in frames:
                    self._take(frame)
            outcome = super().run(timeout, show)
        self.dead.update(rank for link in self.lost for rank in link.ranks)
        return outcome

    def _end(self, outcome: Outcome) -> None:
        if self._running():
            self._stop(SECONDS_TO_STOP)
            self._pump_until(lambda: not self._running(), _SECONDS_TO_DIE)
        self.dead.update(rank for rank in range(len(self.logs)) if rank not in self._exited)

    def _command(self, command: Command, rank: int = -1) -> None:
        for each in self._running() if rank < 0 else [rank]:
            super()._command(command, each)

    def _handle(self, rank: int, event: events.Event) -> None:
        if isinstance(event, CellDone):
            self.done[rank], event = event, events.Exited(event.code)
        elif isinstance(event, events.Exited):
            self.dead.add(rank)
        elif isinstance(event, Shown):
            self.shown[rank] = [*self.shown[rank][1 - MAX_KEPT :], event]
        super()._handle(rank, event)
