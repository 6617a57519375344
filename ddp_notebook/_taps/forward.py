"""Forward passes. Hearing of each module's call is costly, so that is done only in a close look."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ddp_notebook._internals import names, patching, torch_compiler, torch_distributed, torch_modules
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.listeners import Listener, Signal, Tap, be_steady
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import CLOSE_STEPS, steps

_LAST_STEPS = 4  # before a trial's limit, which get a close look too
_MOST_CALLS = 20_000  # of modules, in one close look


class ForwardTap(Tap):
    name = "forward"
    needs = (names.MODULE_CALL, names.COMPILE_FRAME)

    def __init__(self) -> None:
        self.began: Signal[[]] = Signal(self)  # the first forward pass since a backward pass
        self.calling: Signal[[nn.Module]] = Signal(self)  # in any thread, and in a backward pass too
        self.entered: Signal[[nn.Module, object]] = Signal(self)  # in the main thread's forward pass, with its inputs
        self.left: Signal[[nn.Module, object]] = Signal(self)  # with its output
        self.running: list[nn.Module] = []  # outermost first
        self._main, self._calls_left = threading.main_thread().ident, _MOST_CALLS
        self._began_at: int | None = None
        self._patch: patching.Patch | None = None
        self.is_compiled = self._is_kept_on = False
        self._may_enter = self.guarded(self._takes_call)

    @property
    def is_in_pass(self) -> bool:
        """Between a forward pass and its backward pass."""
        return self._began_at == backward.total

    @property
    def is_looking(self) -> bool:
        return self._calls_left > 0 and not self.is_compiled

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), backward]

    def install(self) -> None:
        patching.wrap(names.COMPILE_FRAME, self._on_compile)
        self._allow(_MOST_CALLS)

    def keep_on(self) -> None:
        """From now on modules' calls are told of outside a close look too. Nothing may be compiled."""
        self._is_kept_on = True
        self._allow(self._calls_left)

    def begin(self) -> None:
        if not self.is_in_pass:
            self._began_at = backward.total
            self.began.send()

    @run.ended.hear
    def _drop_a_failed_pass(self, failed: bool) -> None:
        if failed:
            self._began_at = None

    @run.closing.hear
    def _look_no_more(self, failed: bool) -> None:
        self._allow(0)

    @run.cell_began.hear
    def _look_again(self) -> None:
        be_steady(False)
        self._allow(_MOST_CALLS)

    @steps.counted.hear
    def _on_step(self) -> None:
        count = steps.count
        if steps.limit is not None and count >= steps.limit - _LAST_STEPS:
            be_steady(False)
            self._allow(self._calls_left or _MOST_CALLS)
        elif self._calls_left and count >= CLOSE_STEPS:
            self._allow(0)
        elif count == CLOSE_STEPS + 2:  # by then, listeners have put away what the close look left them
            be_steady(True)

    def _allow(self, calls: int) -> None:
        self._calls_left = calls
        if self.is_looking or self._is_kept_on:
            self._patch = self._patch or patching.wrap(names.MODULE_CALL, self._on_call, finish=torch_compiler.skip)
        elif self._patch:
            self._patch.close()
            self._patch = None

    def _on_compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.is_compiled = True
        self._allow(0)
        return original(*args, **kwargs)

    @torch_compiler.skip
    def _on_call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        self.calling.send(module)
        if not self._may_enter():
            return original(module, *args, **kwargs)
        self.running.append(module)
        try:
            self.entered.send(module, (args, kwargs))
            output = original(module, *args, **kwargs)
            self.left.send(module, output)
            return output
        finally:
            self.running.pop()

    def _takes_call(self) -> bool:
        if threading.get_ident() != self._main or torch_distributed.in_backward() or torch_modules.is_transformed():
            return False
        if self.running:
            self._calls_left -= self._calls_left > 1  # a look ends only between passes
            return True
        self._allow(max(self._calls_left - 1, 0))
        if self._patch and torch.is_grad_enabled():
            self.begin()
        return self._patch is not None


forward = ForwardTap()
