"""Writes down each optimizer step: what went in, the loss, the gradients, the learning rate and the weights."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ddp_notebook import _pretend_gpus
from ddp_notebook._code import frames
from ddp_notebook._internals import torch_cuda, torch_distributed, torch_modules, torch_sharding
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._measuring import losses
from ddp_notebook._measuring.log import Measurer, StepLog
from ddp_notebook._measuring.starting import share_start
from ddp_notebook._measuring.weights import Trained, parameters
from ddp_notebook._probes import digests
from ddp_notebook._protocol.measures import MOST_STEPS, MeasuredStep, Sums
from ddp_notebook._taps import calls
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.steps import steps

_STEPS_WITH_LAYERS, _MOST_OUTPUTS = 64, 20_000
_STEPS_BEFORE_A_BREAK = 200  # that are kept, since a resumed run may go back to one
_Pending = tuple[torch.Tensor, torch.Tensor, int]


class CollectiveMeasurer(Measurer):
    @collectives.exchanging.hear
    def _on_collective(self, collective: CollectiveCall) -> None:
        if self._log.is_in_pass and any(tensor.requires_grad for tensor in collective.given):
            self._log.step.collectives.add(collective.primitive)


class StepMeasurer(Measurer):
    def __init__(self, log: StepLog) -> None:
        super().__init__(log)
        self._trained: weakref.WeakKeyDictionary[Any, Trained] = weakref.WeakKeyDictionary()
        self._roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._schedulings = 0
        self._first_sizes: dict[int, float] = {}  # of each model's weights
        self._wants_an_input = False
        self._outputs: list[tuple[int, str, _Pending]] = []

    def install(self) -> None:
        torch.compiler.set_stance("force_eager")
        forward.keep_on()

    @calls.compiling.hear
    def _on_compile(self, *_: object) -> None:
        self._log.remark("disturbed", "torch.compile")

    @forward.entered.hear
    def _on_entry(self, module: nn.Module, inputs: object) -> None:
        if type(module).__name__ == "OptimizedModule":
            self._on_compile()
        step = self._log.step
        if len(forward.running) == 1 and not self._measure.break_at and id(module) not in self._roots:
            self._roots[id(module)] = module
            share_start(self._log, module)
        if len(forward.running) == 1 and not steps.calls and torch.is_grad_enabled():
            size = _size(parameter for parameter in module.parameters() if parameter.requires_grad)
            if self._first_sizes.setdefault(id(module), size) != size and step.losses:
                self._log.remark("by hand", "the weights are updated by hand, and only an optimizer's steps are seen")
        if not self._log.is_in_pass and torch.is_grad_enabled() and next(module.parameters(), None) is not None:
            self._log.is_in_pass = self._wants_an_input = True
            state = self._log.look_for_draws()
            step.random_start = step.random_start or state
            tensors = [tensor for tensor in _tensors(inputs) if tensor.dim()]
            sums = [_read(_sums(tensor)) for tensor in tensors]
            step.inputs = list(map(_add, sums, step.inputs)) if step.inputs else sums
            step.rows += len(tensors[0]) if tensors else 0
        if self._wants_an_input and torch_modules.own_tensors(module) and (tensors := _tensors(inputs)):
            self._wants_an_input = False
            step.first_input = _add(_read(_sums(tensors[0])), step.first_input)

    @forward.left.hear
    def _on_exit(self, module: nn.Module, output: object) -> None:
        if not self._log.is_in_pass or not torch.is_grad_enabled():
            return
        for tensor in [tensor for tensor in _tensors(output) if tensor.is_floating_point() and tensor.numel() > 1][:1]:
            self._log.step.is_rough |= tensor.element_size() < 4
            has_room = steps.count < _STEPS_WITH_LAYERS and len(self._outputs) < _MOST_OUTPUTS
            if has_room and id(module) not in self._log.divided_layers:
                self._outputs.append((id(module), type(module).__name__, _sums(tensor)))

    @backward.beginning.hear
    def _on_backward(self, outputs: Sequence[object]) -> None:
        step, self._log.is_in_pass = self._log.step, False
        self._log.look_for_draws()
        step.losses += [
            losses.describe(loss) for loss in outputs if isinstance(loss, torch.Tensor) and loss.numel() == 1
        ]
        step.frames = step.frames or frames.users()[::-1]

    @steps.counted.hear
    def _drop_a_skipped_step(self) -> None:
        """After a step that was taken, there is nothing left to drop."""
        self._outputs.clear()
        self._log.step = MeasuredStep()

    @calls.scheduled.hear
    def _on_schedule(self, *_: object) -> None:
        self._schedulings += 1

    @calls.loss_scaled.hear
    def _on_scaling(self, scaled: object, scaler: Any, *_: object) -> None:
        self._log.step.loss_scale = scaler.get_scale() if scaler.is_enabled() else 0.0

    @calls.clipped.hear
    def _on_clipping(self, result: None, parameters: object, limit: float, norm: torch.Tensor, *_: object) -> None:
        whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        self._log.step.clipping = float(whole), float(limit)

    @steps.before.hear
    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if steps.is_nested:
            return
        if torch_distributed.in_backward():
            self._log.cut("the optimizer steps inside backward")
            return
        log, step = self._log, self._log.step
        trained = self._trained.get(optimizer)
        if trained is None or not trained.is_current(optimizer):
            trained = self._trained[optimizer] = Trained(log, optimizer)
            step.start = trained.weights(optimizer)
        elif self._measure.break_at:
            step.start = trained.weights(optimizer)
        step.lr = tuple(float(group.get("lr") or 0) for group in optimizer.param_groups)
        step.optimizer, step.schedulings = type(optimizer).__name__, self._schedulings
        if self._measure.break_at:
            step.state, step.size = _state(optimizer), _size(parameters(optimizer))
        if not steps.has_closure:
            step.gradients = trained.gradients(optimizer)

    @steps.after.hear
    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if steps.is_nested:
            return
        log, step, trained = self._log, self._log.step, self._trained[optimizer]
        if steps.has_closure:
            step.gradients = trained.gradients(optimizer)
        step.weights, step.buffers = trained.weights(optimizer), trained.buffers()
        pretence = _pretend_gpus.current
        step.is_on_a_gpu = torch.cuda.is_initialized() and (pretence is None or pretence.devices.are_real)
        step.number = steps.count
        paths = {key: path for each in self._trained.values() for key, path in each.layers.items()}
        for key, kind, sums in self._outputs:
            name = paths.get(key) or kind
            step.layers[name] = kind, _add(_read(sums), step.layers.get(name, (kind, None))[1])
        self._outputs.clear()
        break_at = self._measure.break_at if self._measure.role == "unbroken" else 0
        if 1 < steps.count < break_at - _STEPS_BEFORE_A_BREAK:
            log.step = MeasuredStep()
            return
        log.finish_step()
        if steps.count >= break_at + MOST_STEPS:
            log.cut(f"at most {MOST_STEPS:,} steps are compared")


def _tensors(values: object) -> list[torch.Tensor]:
    plain = (leaf for leaf in digests.leaves(values) if isinstance(leaf, torch.Tensor) and is_plain(leaf))
    return [tensor for tensor in plain if not (tensor.is_complex() or tensor.is_nested or tensor.is_meta)]


def _sums(tensor: torch.Tensor) -> _Pending:
    with torch_cuda.without_modes():
        values = tensor.detach().float()
        return values.abs().sum(), values.square().sum(), values.numel()


def _read(sums: _Pending) -> Sums:
    return Sums(float(sums[0]), float(sums[1]), sums[2])


def _add(one: Sums, other: Sums | None) -> Sums:
    return Sums(one[0] + other[0], one[1] + other[1], one[2] + other[2]) if other else one


def _size(tensors: Iterable[torch.Tensor]) -> float:
    """Of this rank's part."""
    parts = (torch_sharding.local(tensor) for tensor in tensors if not nn.parameter.is_lazy(tensor))
    plain = (tensor for part in parts for tensor in _tensors(part))
    return float(sum(_sums(each)[0].cpu() for each in plain if each.untyped_storage().nbytes()))  # FSDP frees some


def _state(optimizer: torch.optim.Optimizer) -> tuple[float, ...]:
    """For each name in it, the size of this rank's part."""
    totals: dict[str, float] = {}
    for state in optimizer.state.values():
        for name, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, (torch.Tensor, int, float)):
                size = torch.as_tensor(torch_sharding.local(value)).abs().sum(dtype=torch.float32)
                totals[name] = totals.get(name, 0.0) + float(size)
    return tuple(total for _, total in sorted(totals.items()))
