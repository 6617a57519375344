"""Tells other probes of forward passes, backward passes and steps, and decides when they may look closely."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ddp_notebook._internals import torch_cuda, torch_distributed, torch_modules, wrapping
from ddp_notebook._probes import seams
from ddp_notebook._probes.base import Probe, Watch
from ddp_notebook._protocol.channels import CallId

PROBE = "pass"
CLOSE_STEPS = 16
EVERY_STEP_UNTIL = 64  # after which what can wait does
_LAST_STEPS = 4  # before a trial's limit
_MOST_CALLS = 20_000  # of modules, in one close look


class Listener(Probe):
    """A probe that hears of passes. Those that it overrides are `seams.guarded`."""

    def __init__(self, watch: Watch) -> None:
        self._passes = watch.probe(Passes)
        self._passes.add(self)

    def on_begin(self) -> None:
        """The first forward pass since a backward pass begins."""

    def on_model(self, model: CallId, module: nn.Module, inputs: object) -> None:
        """A forward pass begins in a model whose gradients the ranks of `model` average."""

    def on_enter(self, module: nn.Module, inputs: object) -> None:
        """Only in a close look, as `on_leave` is."""

    def on_leave(self, module: nn.Module, output: object) -> None:
        pass

    def on_backward(self, loss: object) -> None:
        pass

    def on_step(self, optimizer: torch.optim.Optimizer) -> None:
        pass


class Passes(Probe):
    name = PROBE

    def __init__(self, watch: Watch) -> None:
        self._clock, self._limit = watch.clock, watch.limit
        self._hearers: dict[str, list[Callable[..., None]]] = {name: [] for name in vars(Listener) if "on_" in name}
        self._calls = torch_modules.Calls(self._on_call)
        self._enter, self._leave = map(torch_distributed.untraced, (self._observe_entry, self._observe_exit))
        self._begin_backward = torch_distributed.untraced(self._observe_backward)
        self._main, self._calls_left, self._is_compiled = threading.main_thread().ident, _MOST_CALLS, False
        self.running: list[nn.Module] = []  # outermost first
        self.is_in_pass = False  # between a forward pass and its backward pass
        self.backwards = self._first_step = 0
        self.partners: set[int] = set()  # with which this rank has exchanged tensors inside a pass
        self.own_partners: set[int] = set()  # those for which the code asked, and not a DTensor

    @property
    def is_looking(self) -> bool:
        return self._calls.is_on

    def add(self, listener: Listener) -> None:
        for name, hearers in self._hearers.items():
            if getattr(type(listener), name) is not getattr(Listener, name):
                hearers.append(getattr(listener, name))

    def install(self) -> None:
        wrapping.wrap(torch_cuda.ENGINE, torch_modules.never_compile(self._on_engine), torch_modules.never_compile)
        torch_modules.before_compiling(self._on_compile)
        self._calls.turn(on=True)

    def finish(self, *, failed: bool) -> None:
        self._calls.turn(on=False)

    def rest(self, *, failed: bool) -> None:
        self.is_in_pass &= not failed

    def begin_again(self) -> None:
        self._first_step, self._calls_left, self.backwards = self._clock.steps, _MOST_CALLS, 0
        if not self.is_looking and not self._is_compiled:
            self._calls.turn(on=True)

    def on_model(self, model: CallId, module: nn.Module, inputs: object) -> None:
        if not torch_distributed.in_backward():
            self._begin()
            self._tell("on_model", model, module, inputs)

    def on_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._tell("on_step", optimizer)
        steps = self._clock.steps - self._first_step
        is_last = self._limit is not None and steps >= self._limit - _LAST_STEPS
        if not is_last and steps >= CLOSE_STEPS:
            self._calls_left = 0
        elif is_last and not self._calls_left:
            self._calls_left = _MOST_CALLS
        if self.is_looking != (on := self._calls_left > 0 and not self._is_compiled):
            self._calls.turn(on=on)

    def _tell(self, what: str, *details: object) -> None:
        for hear in self._hearers[what]:
            hear(*details)

    def _begin(self) -> None:
        if not self.is_in_pass:
            self.is_in_pass = True
            self._tell("on_begin")

    def _on_compile(self) -> None:
        self._is_compiled = True
        self._calls.turn(on=False)

    def _on_call(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._enter(module, (args, kwargs)):
            return original(module, *args, **kwargs)
        try:
            output = original(module, *args, **kwargs)
            self._leave(module, output)
            return output
        finally:
            self.running.pop()

    @seams.guarded(PROBE)
    def _observe_entry(self, module: nn.Module, inputs: object) -> bool:
        if threading.get_ident() != self._main or torch_distributed.in_backward() or torch_modules.is_transformed():
            return False
        self._calls_left -= 1
        if not self.running:
            if self._calls_left <= 0:
                self._calls_left = 0
                self._calls.turn(on=False)
                return False
            if torch.is_grad_enabled():
                self._begin()
        self.running.append(module)
        self._tell("on_enter", module, inputs)
        return True

    @seams.guarded(PROBE)
    def _observe_exit(self, module: nn.Module, output: object) -> None:
        self._tell("on_leave", module, output)

    def _on_engine(self, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad"):  # `autograd.grad` is a part of the forward pass
            self._begin_backward(outputs)
        return original(outputs, *args, **kwargs)

    @seams.guarded(PROBE)
    def _observe_backward(self, outputs: Any) -> None:
        if not torch_distributed.in_backward() and not torch_modules.is_transformed():
            self._tell("on_backward", outputs[0] if outputs else None)
            self.is_in_pass, self.backwards = False, self.backwards + 1
