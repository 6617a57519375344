"""Follows where in the training the rank is, and tells the trace which tensors are weights and which are state."""

import collections
import functools
import itertools
import math
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ddp_notebook._code import frames
from ddp_notebook._pretend_gpus import marks
from ddp_notebook._pretend_gpus.operations import tensors_in
from ddp_notebook._results.estimate import Part
from ddp_notebook._sizing import origins
from ddp_notebook._sizing.trace import Allocation, LayerCall, MemoryTrace, StepTally
from ddp_notebook._taps import definitions
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import steps

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class GraphMarker:
    """It lives as long as the autograd graph that holds it."""

    def __init__(self, step: int, place: frames.Place | None) -> None:
        self.step, self.place = step, place


class Roles(Listener):
    name = "memory"

    def __init__(self, trace: MemoryTrace) -> None:
        self._trace = trace
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._layer_counts = collections.Counter[str]()  # which outlast the models
        self._layer_depth = 0
        self._graphs: weakref.WeakSet[GraphMarker] = weakref.WeakSet()
        self.kept_graphs: dict[int, frames.Place | None] = {}  # by step, those alive at the end of the latest
        self._samples: dict[str, dict[int, list[tuple[int, ...]]]] = {}  # by model and backward pass
        self._called: set[int] = set()  # models, since the last backward pass
        self.has_computed = self.could_fuse = False
        self.largest_batch = 0

    def install(self) -> None:
        forward.keep_on()

    def layers(self) -> dict[str, int]:
        """The outermost that models repeat, with how many there are of each."""
        found = self._layer_counts
        return {name: number for name, number in found.items() if not any(name.startswith(f"{n}.") for n in found)}

    def sample_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The largest in each backward pass, for the first model that was trained."""
        return tuple(tuple(max(each, key=math.prod)) for each in next(iter(self._samples.values()), {}).values())

    @forward.entered.hear
    def _on_entry(self, module: nn.Module, inputs: object) -> None:
        trace, self.has_computed = self._trace, True
        if module not in self._names and forward.running[1:] and not any(True for _ in module.parameters()):
            self._names[module] = trace.module  # it is made on the spot, and is no part of a model
        elif module not in self._names:
            self._name_all_in(module)
        if len(forward.running) == 1 and trace.moment != "step":
            trace.moment = "forward"
            self._note_samples(module, inputs)
            self._called |= {id(module)} if torch.is_grad_enabled() else set()
        trace.module = self._names[module]
        if module in self._layers and not 0 < self._layer_depth < len(forward.running):
            trace.layer, self._layer_depth = LayerCall(), len(forward.running)

    @forward.calling.hear
    def _on_recomputing(self, module: nn.Module) -> None:
        """A checkpointed layer runs again just before its own part of the backward pass."""
        if self._trace.moment == "backward":
            self._trace.module = "".join(self._names.get(module, "").partition("*")[:2])

    @forward.left.hear
    def _on_exit(self, module: nn.Module, output: object) -> None:
        trace, outer = self._trace, forward.running[-2:-1]
        trace.module = self._names[outer[0]] if outer else ""
        if trace.layer and self._layer_depth == len(forward.running):
            for held in self._allocations(output):
                held.layer = None
            trace.layer.ended, trace.layer, self._layer_depth = trace.tick(), None, 0
        if not outer and trace.moment == "forward":
            trace.moment = "between"

    @backward.beginning.hear
    def _on_backward(self, losses: Sequence[Any]) -> None:
        trace, self.has_computed = self._trace, True
        trace.moment, trace.steps[-1].passes = "backward", trace.steps[-1].passes + 1
        trace.steps[-1].trained[trace.steps[-1].passes], self._called = (steps.calls, frozenset(self._called)), set()
        for node in filter(None, (getattr(loss, "grad_fn", None) for loss in losses)):
            self._graphs.add(node.metadata.setdefault(__name__, GraphMarker(len(trace.steps), origins.caller().place)))

    @backward.ended.hear
    def _after_backward(self) -> None:
        self._trace.moment, self._trace.module = "between", ""

    @steps.before.hear
    def _before_step(self, optimizer: Optimizer) -> None:
        self._trace.moment, self._trace.steps[-1].stepped = "step", self._trace.tick()
        if not steps.is_nested:
            self.could_fuse |= "fused" in (settings := getattr(optimizer, "defaults", {})) and not settings["fused"]
            for model in self._models:
                self._label_weights(model)

    @steps.after.hear
    def _after_step(self, optimizer: Optimizer) -> None:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            owner = next((held.module for held in self._allocations(weight)), "")
            if not self._models:
                self._label(weight, "parameters", owner)
            elif not isinstance(weight, nn.Parameter):  # a master copy, as DeepSpeed keeps
                self._label(weight, "optimizer", owner, unless="parameters")
            self._label(optimizer.state.get(weight), "optimizer", owner)
        if not steps.is_nested:
            self._trace.moment = "between"

    @steps.counted.hear
    def _on_step(self) -> None:
        self._trace.steps.append(StepTally(self._trace.tick()))
        self.kept_graphs = {marker.step: marker.place for marker in self._graphs}

    def _note_samples(self, module: nn.Module, inputs: object) -> None:
        """By the first input, less its batch dimension, since an epoch's last batch is often short."""
        if torch.is_grad_enabled() and (first := next(tensors_in(inputs), None)) is not None and first.dim() > 1:
            self._samples.setdefault(self._names[module], {}).setdefault(backward.total, []).append(first.shape[1:])
            self.largest_batch = max(self.largest_batch, len(first))

    def _name_all_in(self, model: nn.Module) -> None:
        self._models.add(model)
        for path, module in model.named_modules():
            name = _NUMBER.sub("*", definitions.bare(f"{path}.")).rstrip(".") or type(module).__name__
            self._names[module] = f"model.{name}" if name.startswith("*") else name
            if isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
                kinds = collections.Counter(map(type, module.children()))
                self._layers.update(child for child in module.children() if kinds[type(child)] > 1)
        self._layer_counts |= collections.Counter(self._names[layer] for layer in self._layers)
        self._label_weights(model)

    def _label_weights(self, model: nn.Module) -> None:
        """FSDP and DeepSpeed keep many modules' tensors in one buffer, which is named after what holds them all."""
        owners: dict[tuple[Allocation, Part], list[list[str]]] = collections.defaultdict(list)
        for module in model.modules():
            path = self._names.get(module, "").split(".")
            for weight in module.parameters(recurse=False):
                for held in self._allocations([weight, getattr(weight, "ds_tensor", None)]):
                    owners[held, "parameters"].append(path)
                for held in self._allocations(weight.grad):
                    owners[held, "gradients"].append(path)
        for (held, part), paths in owners.items():
            held.label(part, ".".join(functools.reduce(_shared_start, paths)) or self._names.get(model, ""))

    def _label(self, tensors: object, part: Part, module: str, unless: Part | None = None) -> None:
        for held in self._allocations(tensors):
            if held.part != unless:
                held.label(part, module)

    def _allocations(self, tensors: object) -> Iterator[Allocation]:
        for tensor in tensors_in(tensors):
            if isinstance(memory := marks.memory_of(tensor), torch.UntypedStorage):
                yield self._trace.of(memory)


def _shared_start(one: list[str], other: list[str]) -> list[str]:
    return [part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
