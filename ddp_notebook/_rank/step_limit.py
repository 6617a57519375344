"""Under `steps=`, ends a rank's training after the last: at once, or where it would take one more."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from ddp_notebook._code import frames
from ddp_notebook._frameworks.base import Explain
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Idle
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import steps


class StepLimitReached(BaseException):
    """The trial has taken the steps that it was asked to. Like KeyboardInterrupt, it passes `except Exception`."""


class _StepRefused(BaseException):
    """It leaves only a Trainer's epoch, and the Trainer then ends by its own means."""


class StepLimit(Listener):
    """It must start after the probes, so that they see the last step."""

    name = "step-limit"
    sees_pretend_gpus = True

    def __init__(self, limit: int | None = None, *, cuts_epoch: bool = False) -> None:
        self.limit, self.cuts_epoch, self.has_ended = limit, cuts_epoch, False
        self.on_epoch_end: Callable[[], object] = lambda: None  # that a Trainer is told to make
        self.before_ending: Callable[[bool], object] = lambda is_after_trainer: None
        self.on_overrun: Callable[[], object] = lambda: None  # the code caught `StepLimitReached`, and trains on
        self.before_refusing: Callable[[], object] = lambda: None  # a step; it may extend the limit
        self.has_other_doubts: Callable[[], bool] = lambda: False  # than the cut, about a failure: an estimate's
        self.target: object = None  # a Trainer whose own method is the target, and so has nothing after it
        self._trainers = self._epochs = 0  # under way
        self._has_ended_an_epoch = self._has_stopped_a_trainer = False
        self._late: set[int] = set()  # the other optimizers that have finished the last step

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
        if self.cuts_epoch:
            steps.limit = None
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
        elif self._has_stopped_a_trainer and trainer is not self.target:
            self.end(is_after_trainer=True)

    def ends_epoch(self) -> bool:
        if self._has_ended_an_epoch or not (self.is_spent and self.is_up):
            return False
        if not self.cuts_epoch:
            self.end()
        self._has_ended_an_epoch = True
        self.on_epoch_end()
        return True

    def run_epoch(self, epoch: Callable[[], object]) -> bool:
        self._epochs += 1
        try:
            epoch()
        except _StepRefused:
            self.stop_trainer()
            return False
        finally:
            self._epochs -= 1
        return True

    def end_if_spent(self) -> None:
        """Without waiting for the next step, unless a Trainer will end by its own means."""
        if self.is_spent and not self._trainers:
            self.end()

    def extend(self, more: int) -> bool:
        """Unless a Trainer has been given the limit. The next optimizer to step is the one that counts."""
        if self.limit is None or self._trainers or self.has_ended:
            return False
        steps.limit = self.limit = self.limit + more
        steps.forget_first()
        self._late.clear()
        return True

    def stop_trainer(self) -> None:
        self._has_stopped_a_trainer = True

    @steps.nearing.hear
    def _before_step(self, optimizer: object) -> None:
        if self.has_ended:
            self.on_overrun()
        if self.is_spent and (steps.is_first(optimizer) or not steps.has_first or id(optimizer) in self._late):
            self.before_refusing()
            if not self.is_spent:
                return
            if self._epochs and self.cuts_epoch:
                raise _StepRefused
            self.end()

    @steps.after.hear
    def _after_any_step(self, optimizer: object) -> None:
        if self.is_spent and not steps.is_nested:
            self._late.add(id(optimizer))

    @steps.counted.hear
    def _after_step(self) -> None:
        if self.is_spent and not (self._trainers or self.cuts_epoch):
            self.end()

    def end(self, *, is_after_trainer: bool = False) -> NoReturn:
        if self.has_ended:
            self.on_overrun()
        self.before_ending(is_after_trainer)
        self.has_ended = True
        raise StepLimitReached(f"the trial has taken its {self.limit} steps")
