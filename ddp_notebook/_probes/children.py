"""Counts the optimizer steps of processes that a rank starts, as Hogwild does. No probe watches those."""

import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddp_notebook._internals import processes, torch_distributed
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Counted


class Steps:
    """Each child adds a byte to a file of its own for a step."""

    def __init__(self, scratch: str, limit: int | None) -> None:
        self._folder, self._limit = Path(scratch, f"steps-{os.getpid()}"), limit
        os.register_at_fork(after_in_child=lambda: _count(str(self._folder), limit))
        _pass_on(str(self._folder), limit)

    @property
    def are_spent(self) -> bool:
        return self._limit is not None and self._most() >= self._limit

    def report(self, own: int) -> None:
        if most := self._most():
            outbox.unwatched("Processes that the code started trained by themselves, and no probe looked at them.")
            outbox.post(Counted(max(most, own)))

    def _most(self) -> int:
        return max((file.stat().st_size for file in self._folder.glob("*")), default=0)


def _pass_on(folder: str, limit: int | None) -> None:
    processes.run_in_spawned(__name__, f"_count({folder!r}, {limit}), _pass_on({folder!r}, {limit})")


def _count(folder: str, limit: int | None) -> None:
    pid = os.getpid()
    first: Callable[[], object] = lambda: None  # noqa: E731

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal first
        if os.getpid() != pid or torch.utils.data.get_worker_info() or first() not in (None, optimizer):
            return
        first = weakref.ref(optimizer)
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, str(pid)), "ab", buffering=0) as file:
            file.write(b".")
            if limit is not None and file.tell() >= limit:
                threading.Event().wait()  # until the rank sees it, and ends the trial

    register_optimizer_step_post_hook(torch_distributed.untraced_hook(after_step, lambda: None))
