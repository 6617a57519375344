"""Counts a rank's optimizer steps, and under `steps=` ends its training after the last."""

import collections
import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_notebook._code import frames
from ddp_notebook._frameworks.base import Explain
from ddp_notebook._internals import torch_distributed
from ddp_notebook._probes import seams
from ddp_notebook._probes.passes import EVERY_STEP_UNTIL
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Counted, Idle

_STEPS_TO_HAND_OVER = 32  # of another optimizer in a row, after which the first is taken to be done


class Enough(BaseException):
    """The trial has taken the steps that it was asked to. Like KeyboardInterrupt, it passes `except Exception`."""


class Counter:
    """It is no probe: it also counts under `watch=False`."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.count, self.has_ended = limit, 0, False
        self.before_ending: Callable[[], object] = lambda: None
        self.on_overrun: Callable[[], object] = lambda: None  # the code caught `Enough`, and trains on
        self.target: object = None  # a Trainer whose own method is the target, and so has nothing after it
        self._first: Callable[[], object] = lambda: None
        self._others: collections.Counter[int] = collections.Counter()
        self._depth = self._calls = self._trainers = 0

    def install(self) -> None:
        """After the probes, so that they see the last step."""
        register_optimizer_step_pre_hook(seams.step_hook("step-counting", self._before))
        register_optimizer_step_post_hook(seams.step_hook("step-counting", self._after))
        seams.wrap((torch.amp.GradScaler, "step"), self._on_scaled_step)

    @property
    def is_spent(self) -> bool:
        return self.limit is not None and self.count >= self.limit

    def call(self, target: Callable[..., object], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> object:
        """None for a target that was ended."""
        with contextlib.suppress(Enough):
            return target(*args, **kwargs)
        return None

    def hand_over(self, usual: int) -> int:
        """For a loop of our own, which takes this many steps and ends by itself."""
        steps, self.limit = self.limit or usual, None
        return steps

    @contextlib.contextmanager
    def training(self, trainer: object, explain_idleness: Explain) -> Iterator[None]:
        if self.has_ended:
            self.on_overrun()
        self._trainers += 1
        try:
            yield
        finally:
            self._trainers -= 1
        if not self.count and outbox.is_open():
            outbox.send(Idle("trainer", *explain_idleness(), frames.users()))
        elif self.is_spent and trainer is not self.target:
            self._end()

    def _before(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not outbox.is_open():  # a child of the rank
            return
        if self.has_ended:
            self.on_overrun()
        if self.is_spent and optimizer is self._first():  # a Trainer that takes several steps for one batch
            self._end()
        self._depth += 1

    def _after(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not outbox.is_open():
            return
        self._depth -= 1
        # A step that raised leaves the depth too high, so only the stack can say that this one is inside another.
        if self._depth > 0 and torch_distributed.steps_under_way(frames.outward(sys._getframe())) > 1:
            return
        self._depth = 0
        self._count(optimizer)

    def _on_scaled_step(
        self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        calls = self._calls
        result = original(scaler, optimizer, *args, **kwargs)
        if self._calls == calls and outbox.is_open():  # the scaler skipped it
            self._count(getattr(optimizer, "optimizer", optimizer))
        return result

    def _count(self, optimizer: object) -> None:
        self._calls += 1
        if optimizer is not self._first():
            self._others[id(optimizer)] += 1
            if self._first() is not None and self._others[id(optimizer)] < _STEPS_TO_HAND_OVER:
                return
            self._first = weakref.ref(optimizer)
        self._others.clear()
        self.count += 1
        (outbox.send if self.count <= EVERY_STEP_UNTIL else outbox.post)(Counted(self.count))
        if self.is_spent and not self._trainers:
            self._end()

    def _end(self) -> None:
        if self.has_ended:
            self.on_overrun()
        self.before_ending()
        self.has_ended = True
        raise Enough(f"the trial has taken its {self.limit} steps")
