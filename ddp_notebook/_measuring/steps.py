"""Writes down each optimizer step: what went in, the loss, the gradients, the learning rate and the weights."""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_notebook._code import frames
from ddp_notebook._internals import torch_cuda, torch_distributed, torch_modules, torch_sharding, wrapping
from ddp_notebook._measuring import losses
from ddp_notebook._measuring.notebook import Notebook
from ddp_notebook._measuring.weights import Trained, share_start
from ddp_notebook._probes import digests
from ddp_notebook._probes.collectives import Collectives
from ddp_notebook._probes.exchanges import Exchange
from ddp_notebook._protocol.measures import MOST_STEPS, Sums
from ddp_notebook._training import gradients

_STEPS_WITH_LAYERS, _MOST_OUTPUTS = 64, 20_000
_Pending = tuple[torch.Tensor, torch.Tensor, int]


class Steps:
    def __init__(self, notebook: Notebook) -> None:
        self._notebook, self._measure = notebook, notebook.measure
        self._calms = self._measure.role not in ("unbroken", "resumed")
        self._enter, self._leave = notebook.safely(self._observe_entry), notebook.safely(self._observe_exit)
        self._trained: weakref.WeakKeyDictionary[Any, Trained] = weakref.WeakKeyDictionary()
        self._roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._first: Callable[[], object] = lambda: None
        self._depth = self._steps_under_way = self._schedulings = 0
        self._is_in_pass = self._wants_an_input = self._has_closure = False
        self._outputs: list[tuple[int, str, _Pending]] = []

    def install(self, collectives: Collectives | None) -> None:
        safely = self._notebook.safely
        torch_modules.Calls(self._on_call).turn(on=True)
        torch.compiler.set_stance("force_eager")
        self._after_calls((torch, "compile"), lambda *_: self._notebook.remark("disturbed", "torch.compile"))
        self._after_calls((torch.optim.lr_scheduler.LRScheduler, "step"), self._observe_schedule)
        self._after_calls((torch.amp.GradScaler, "scale"), safely(self._observe_scaler))
        if hasattr(*torch_modules.CLIPPING):
            self._after_calls(torch_modules.CLIPPING, safely(self._observe_clipping))
        wrapping.wrap(torch_cuda.ENGINE, self._on_engine)
        register_optimizer_step_pre_hook(safely(self._before))
        register_optimizer_step_post_hook(safely(self._after))
        if collectives:
            collectives.hearers.append(self._on_exchange)
        if self._calms:
            gradients.calm_functions(self._on_calming, norms=self._measure.calms_norms).__enter__()

    @staticmethod
    def _after_calls(seam: wrapping.Seam, observe: Callable[..., object]) -> None:
        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            observe(*args)
            return result

        wrapping.wrap(seam, around)

    def _on_calming(self, what: str) -> None:
        self._notebook.remark("calmed", what)

    def _on_call(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._calms:
            gradients.calm_layer(module, self._on_calming, norms=self._measure.calms_norms)
        if threading.current_thread() is not threading.main_thread() or torch_distributed.in_backward():
            return original(module, *args, **kwargs)
        self._enter(module, (args, kwargs))
        self._depth += 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._depth -= 1
        self._leave(module, output)
        return output

    def _observe_entry(self, module: nn.Module, inputs: object) -> None:
        if type(module).__name__ == "OptimizedModule":
            self._notebook.remark("disturbed", "torch.compile")
        if torch_modules.is_transformed():
            return
        step = self._notebook.step
        if not self._depth and self._calms and id(module) not in self._roots:
            self._roots[id(module)] = module
            share_start(self._notebook, module)
        if not self._is_in_pass and torch.is_grad_enabled() and next(module.parameters(), None) is not None:
            self._is_in_pass = self._wants_an_input = True
            state = self._notebook.look_for_draws()
            step.random_start = step.random_start or state
            tensors = [tensor for tensor in _tensors(inputs) if tensor.dim()]
            sums = [_read(_sums(tensor)) for tensor in tensors]
            step.inputs = list(map(_add, sums, step.inputs)) if step.inputs else sums
            step.rows += len(tensors[0]) if tensors else 0
        if self._wants_an_input and torch_modules.own_tensors(module) and (tensors := _tensors(inputs)):
            self._wants_an_input = False
            step.first_input = _add(_read(_sums(tensors[0])), step.first_input)

    def _observe_exit(self, module: nn.Module, output: object) -> None:
        if not self._is_in_pass or not torch.is_grad_enabled() or torch_modules.is_transformed():
            return
        for tensor in [tensor for tensor in _tensors(output) if tensor.is_floating_point() and tensor.numel() > 1][:1]:
            self._notebook.step.is_rough |= tensor.element_size() < 4
            if self._notebook.number < _STEPS_WITH_LAYERS and len(self._outputs) < _MOST_OUTPUTS:
                self._outputs.append((id(module), type(module).__name__, _sums(tensor)))

    def _on_engine(self, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad") and not torch_distributed.in_backward():
            self._notebook.safely(self._observe_loss)(outputs)
        return original(outputs, *args, **kwargs)

    def _observe_loss(self, outputs: Any) -> None:
        step, self._is_in_pass = self._notebook.step, False
        self._notebook.look_for_draws()
        step.losses += [
            losses.describe(loss) for loss in outputs if isinstance(loss, torch.Tensor) and loss.numel() == 1
        ]
        step.frames = step.frames or frames.users()[::-1]

    def _on_exchange(self, exchange: Exchange) -> None:
        if self._is_in_pass and any(tensor.requires_grad for tensor in exchange.given):
            self._notebook.step.collectives.add(exchange.primitive)

    def _observe_schedule(self, *_: object) -> None:
        self._schedulings += 1

    def _observe_scaler(self, scaler: Any, *_: object) -> None:
        self._notebook.step.loss_scale = scaler.get_scale() if scaler.is_enabled() else 0.0

    def _observe_clipping(self, parameters: object, limit: float, norm: torch.Tensor, *_: object) -> None:
        whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        self._notebook.step.clipping = float(whole), float(limit)

    def _before(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Mapping[str, Any]) -> None:
        self._steps_under_way += 1
        if self._steps_under_way > 1:
            return
        if torch_distributed.in_backward():
            self._notebook.remark("cut", "the optimizer steps inside backward")
            return
        notebook, step = self._notebook, self._notebook.step
        trained = self._trained.get(optimizer)
        if trained is None or not trained.is_current(optimizer):
            trained = self._trained[optimizer] = Trained(notebook, optimizer)
            step.start = trained.weights(optimizer)
        step.lr = tuple(float(group.get("lr") or 0) for group in optimizer.param_groups)
        step.optimizer, step.schedulings = type(optimizer).__name__, self._schedulings
        if not self._calms and notebook.number == (0 if self._measure.role == "resumed" else self._measure.break_at):
            step.state, step.start = _state(optimizer), step.start or trained.weights(optimizer)
        self._has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        if not self._has_closure:
            step.gradients = trained.gradients(optimizer)

    def _after(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._steps_under_way -= 1
        if self._steps_under_way:
            return
        notebook, step, trained = self._notebook, self._notebook.step, self._trained[optimizer]
        if self._has_closure:
            step.gradients = trained.gradients(optimizer)
        step.weights, step.buffers = trained.weights(optimizer), trained.buffers()
        step.is_on_a_gpu = torch.cuda.is_initialized()
        if self._first() is None:
            self._first = weakref.ref(optimizer)
        notebook.number += optimizer is self._first()
        step.number = notebook.number
        paths = {key: path for each in self._trained.values() for key, path in each.layers.items()}
        for key, kind, sums in self._outputs:
            name = paths.get(key) or kind
            step.layers[name] = kind, _add(_read(sums), step.layers.get(name, (kind, None))[1])
        self._outputs.clear()
        notebook.turn_the_page()
        if notebook.number >= MOST_STEPS:
            notebook.remark("cut", f"at most {MOST_STEPS:,} steps are compared")


def _tensors(values: object) -> list[torch.Tensor]:
    plain = (leaf for leaf in digests.leaves(values) if isinstance(leaf, torch.Tensor) and digests.is_plain(leaf))
    return [tensor for tensor in plain if not (tensor.is_complex() or tensor.is_nested or tensor.is_meta)]


def _sums(tensor: torch.Tensor) -> _Pending:
    with torch_cuda.without_modes():
        values = tensor.detach().float()
        return values.abs().sum(), values.square().sum(), values.numel()


def _read(sums: _Pending) -> Sums:
    return Sums(float(sums[0]), float(sums[1]), sums[2])


def _add(one: Sums, other: Sums | None) -> Sums:
    return Sums(one[0] + other[0], one[1] + other[1], one[2] + other[2]) if other else one


def _state(optimizer: torch.optim.Optimizer) -> tuple[float, ...]:
    """For each name in it, the size of this rank's part."""
    totals: dict[str, float] = {}
    for state in optimizer.state.values():
        for name, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, (torch.Tensor, int, float)):
                size = torch.as_tensor(torch_sharding.local(value)).abs().sum(dtype=torch.float32)
                totals[name] = totals.get(name, 0.0) + float(size)
    return tuple(total for _, total in sorted(totals.items()))
