"""Counts the optimizer steps of processes that a rank starts, as Hogwild does. No probe watches those."""

import os
from pathlib import Path

from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Counted
from ddp_notebook._taps import child_steps


class ChildSteps:
    """Each child adds a byte to a file of its own for a step."""

    def __init__(self, scratch: str, limit: int | None) -> None:
        self._folder, self._limit = Path(scratch, f"steps-{os.getpid()}"), limit
        child_steps.count_in_children(str(self._folder), limit)

    @property
    def are_spent(self) -> bool:
        return self._limit is not None and self._most() >= self._limit

    def report(self, own: int) -> None:
        if most := self._most():
            outbox.unwatched("Processes that the code started trained by themselves, and were not checked.")
            outbox.post(Counted(max(most, own)))

    def forget(self) -> None:
        for file in self._folder.glob("*"):
            file.unlink()

    def _most(self) -> int:
        return max((file.stat().st_size for file in self._folder.glob("*")), default=0)
