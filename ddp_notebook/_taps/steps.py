"""Optimizer steps, and the one count of them."""

import collections
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_notebook._code import frames
from ddp_notebook._internals import names, torch_compiler
from ddp_notebook._protocol import outbox
from ddp_notebook._taps import listeners
from ddp_notebook._taps.listeners import Signal, Tap
from ddp_notebook._taps.run import run

CLOSE_STEPS = 16  # the first, at which probes look closely
EVERY_STEP_UNTIL = 64  # after which what can wait does
_STRIDE = 8
_STEPS_TO_HAND_OVER = 32  # of another optimizer in a row, after which the first is taken to be done
_STEP_WRAPPER = Optimizer.profile_hook_step(print).__code__


class StepTap(Tap):
    """With several optimizers, a step of the first one is a step of the loop. One that a scaler skips counts too."""

    name = "step"
    works_in_children = True

    def __init__(self) -> None:
        self.nearing: Signal[[Optimizer]] = Signal(self)  # a step that is inside no other, which a scaler may yet skip
        self.before: Signal[[Optimizer]] = Signal(self)  # each optimizer's step
        self.after: Signal[[Optimizer]] = Signal(self)
        self.counted: Signal[[]] = Signal(self)  # a step of the loop, after `after`
        # Before that, a scaler's step, and whether it was skipped. A fused optimizer keeps that in a tensor.
        self.scaled: Signal[[object, bool | torch.Tensor]] = Signal(self)
        self.total = 0  # of the loop's steps
        self.calls = 0  # steps of all optimizers, but for those inside another's
        self.has_closure = False  # the step under way computes its own gradients
        self.limit: int | None = None  # the `count` at which the trial is to end
        self._depth = self._earlier = self._engines = 0
        self._scaling: tuple[object, bool] | None = None
        self._is_muted = False
        self._first: Callable[[], object] = lambda: None
        self._others: collections.Counter[int] = collections.Counter()
        self._captured: list[object] | None = None  # the optimizers that have stepped in the graph being captured
        self._graphs: weakref.WeakKeyDictionary[object, list[object]] = weakref.WeakKeyDictionary()

    @property
    def count(self) -> int:
        """On live ranks, in this cell."""
        return self.total - self._earlier

    @property
    def is_nested(self) -> bool:
        """Whether the step under way is a part of another optimizer's."""
        return self._depth > 1

    def is_first(self, optimizer: object) -> bool:
        return optimizer is self._first()

    @property
    def has_first(self) -> bool:
        """If not, the next optimizer to step becomes the first."""
        return self._first() is not None

    def forget_first(self) -> None:
        self._first = lambda: None

    def install(self) -> None:
        note = "An optimizer step that is compiled with fullgraph=True was neither counted nor checked."
        register_optimizer_step_pre_hook(torch_compiler.disable_hook(self._before, lambda: outbox.unwatched(note)))
        register_optimizer_step_post_hook(torch_compiler.disable_hook(self._after, lambda: None))
        listeners.wrap((torch.amp.GradScaler, "step"), self._on_scaled_step)
        listeners.wrap(names.DEEPSPEED_STEP, self._on_engine_step)
        listeners.wrap(names.INIT_OPTIMIZER_STATE, self._muted)
        if hasattr(graph := torch.cuda.CUDAGraph, "replay"):  # pretend GPUs have no graphs
            listeners.wrap((graph, "capture_begin"), self._on_capture)
            listeners.wrap((graph, "capture_end"), self._on_captured)
            listeners.wrap((graph, "replay"), self._on_replay)

    @run.cell_began.hear
    def count_afresh(self) -> None:
        self._earlier = self.total
        self.forget_first()

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if self._is_muted:
            return
        self._depth = _steps_under_way() + self._engines if self._depth else 1  # a step that raised leaves it too high
        if not self.is_nested:
            self.has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            self._near(optimizer)
        self.before.send(optimizer)

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_muted:
            return
        self._depth = _steps_under_way() + self._engines if self._depth != 1 else 1
        is_counted = not self.is_nested and self._count(optimizer)
        self.after.send(optimizer)
        if self._scaling and not self.is_nested:
            (scaler, is_skipped), self._scaling = self._scaling, None
            self.scaled.send(scaler, vars(optimizer).get("found_inf", is_skipped))
        self._depth = max(self._depth - 1, 0)
        if is_counted:
            self.counted.send()

    def _on_scaled_step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kw: Any) -> Any:
        if self._engines or not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kw)
        self._near(getattr(optimizer, "optimizer", optimizer))
        calls, self._scaling = self.calls, (scaler, False)
        try:
            result = original(scaler, optimizer, *args, **kw)
        finally:
            self._scaling = None
        if self.calls == calls:
            is_counted = self._count(getattr(optimizer, "optimizer", optimizer))
            self.scaled.send(scaler, True)
            if is_counted:
                self.counted.send()
        return result

    def _on_engine_step(self, original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed steps one optimizer once for each group of parameters, or not at all after an overflow."""
        optimizer = self.guarded(names.DEEPSPEED_OPTIMIZER.of)(engine)
        if not isinstance(optimizer, Optimizer):
            return original(engine, *args, **kwargs)
        self._depth = 0
        self._before(optimizer, (), {})
        self._engines += 1
        try:
            result = original(engine, *args, **kwargs)
        finally:
            self._engines -= 1
        self._depth, self._scaling = 1, (engine, not engine.was_step_applied())
        self._after(optimizer)
        return result

    def _muted(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A distributed checkpoint steps an optimizer at a rate of 0, only to give it a state to load into."""
        self._is_muted = True
        try:
            original(*args, **kwargs)
        finally:
            self._is_muted = False

    def _on_capture(self, original: Callable[..., None], graph: object, *args: Any, **kwargs: Any) -> None:
        original(graph, *args, **kwargs)
        self._captured = self._graphs[graph] = []

    def _on_captured(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._captured = None
        original(*args, **kwargs)

    def _on_replay(self, original: Callable[..., None], graph: object) -> None:
        """A CUDA graph takes its steps when it is replayed, with no Python, and not when it is captured."""
        for optimizer in (stepped := self._graphs.get(graph, ())):
            self._near(optimizer)
        original(graph)
        for optimizer in stepped:
            if self._count(optimizer):
                self.counted.send()

    def _near(self, optimizer: Any) -> None:
        if self._captured is None:
            self.nearing.send(optimizer)

    def _count(self, optimizer: object) -> bool:
        self.calls += 1
        if self._captured is not None:
            self._captured.append(optimizer)
            return False
        if optimizer is not self._first():
            self._others[id(optimizer)] += 1
            if self._first() is not None and self._others[id(optimizer)] < _STEPS_TO_HAND_OVER:
                return False
            self._first = weakref.ref(optimizer)
        self._others.clear()
        self.total += 1
        return True


def is_reported(count: int) -> bool:
    """Whether the step with this number is one that every rank reports."""
    return count <= EVERY_STEP_UNTIL or not count % _STRIDE


def _steps_under_way() -> int:
    return sum(frame.f_code is _STEP_WRAPPER for frame in frames.outward(sys._getframe()))


steps = StepTap()
