"""Under `steps=`, ends a rank's training after the last."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ddp_notebook._code import frames
from ddp_notebook._frameworks.base import Explain
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Idle
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import steps


class StepLimitReached(BaseException):
    """The trial has taken the steps that it was asked to. Like KeyboardInterrupt, it passes `except Exception`."""


class StepLimit(Listener):
    """It must start after the probes, so that they see the last step."""

    name = "step-limit"
    sees_pretend_gpus = True

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.has_ended = limit, False
        self.before_ending: Callable[[], object] = lambda: None
        self.on_overrun: Callable[[], object] = lambda: None  # the code caught `StepLimitReached`, and trains on
        self.target: object = None  # a Trainer whose own method is the target, and so has nothing after it
        self._trainers = 0

    def install(self) -> None:
        steps.limit = self.limit

    def fail(self, error: Exception) -> None:
        """It is that of work which was still queued on a GPU."""
        raise error

    @property
    def is_spent(self) -> bool:
        return self.limit is not None and steps.count >= self.limit

    def call(self, target: Callable[..., object], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> object:
        """None for a target that was ended."""
        with contextlib.suppress(StepLimitReached):
            return target(*args, **kwargs)
        return None

    def hand_over(self, usual: int) -> int:
        """For a loop of our own, which takes this many steps and ends by itself."""
        count, self.limit = self.limit or usual, None
        return count

    @contextlib.contextmanager
    def training(self, trainer: object, explain_idleness: Explain) -> Iterator[None]:
        if self.has_ended:
            self.on_overrun()
        self._trainers += 1
        try:
            yield
        finally:
            self._trainers -= 1
        if not steps.count and outbox.is_open():
            outbox.send(Idle("trainer", *explain_idleness(), frames.users()))
        elif self.is_spent and self.is_up and trainer is not self.target:
            self._end()

    @steps.before.hear
    def _before_step(self, optimizer: object) -> None:
        if self.has_ended:
            self.on_overrun()
        if self.is_spent and steps.is_first(optimizer):  # a Trainer that takes several steps for one batch
            self._end()

    @steps.counted.hear
    def _after_step(self) -> None:
        if self.is_spent and not self._trainers:
            self._end()

    def _end(self) -> None:
        if self.has_ended:
            self.on_overrun()
        self.before_ending()
        self.has_ended = True
        raise StepLimitReached(f"the trial has taken its {self.limit} steps")
