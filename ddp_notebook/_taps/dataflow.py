"""Follows, in the first passes, what comes out of a collective or a module, to see whether it reaches a loss."""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ddp_notebook._code import frames
from ddp_notebook._internals import names, torch_cuda, torch_distributed, torch_modules
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._pretend_gpus.operations import tensors_in
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Signal, Tap
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

PASSES, _MOST_FLOWS = 3, 48
_SHAPED_LIKE = re.compile(r".*_like$|new_(?!tensor)")
_JOINING = re.compile(r"__setitem__|copy_|cat|concat\w*|\w?stack|where|\w*scatter_?|index_(put|copy)_?")


class Flow:
    """All that was computed from some tensors."""

    def __init__(self, tensors: object) -> None:
        self.touched = weakref.WeakSet(_storages(tensors))
        self.has_fed_the_loss = False
        self.has_left_sight = False  # through NumPy or a tensor of another class, so it may have fed the loss
        self.was_joined = False  # with a tensor that has a graph, which may have taken a part's place

    def is_behind(self, tensors: Sequence[object]) -> bool:
        """Whether one of them was computed from it."""
        return any(storage in self.touched for storage in _storages(list(tensors)))


class DataflowTap(Tap):
    name = "dataflow"

    def __init__(self) -> None:
        self.settling: Signal[[]] = Signal(self)  # the flows so far are followed no further
        self._flows: list[Flow] = []
        self._mode: _Following | None = None

    def follow(self, stack: Sequence[FrameType], tensors: object) -> Flow | None:
        """None where it cannot be done."""
        if not (self.is_up and backward.count < PASSES and forward.is_in_pass and forward.is_looking):
            return None
        if len(self._flows) >= _MOST_FLOWS or torch_distributed.in_backward() or _has_other_modes(stack):
            return None
        if self._mode is None:
            self._mode = _Following(self.guarded(self._on_operation))
            torch_cuda.enter(self._mode)
        self._flows.append(flow := Flow(tensors))
        return flow

    @backward.beginning.hear_closely
    def _on_backward(self, losses: Sequence[object]) -> None:
        for flow in self._flows:
            flow.has_fed_the_loss |= flow.is_behind(losses)

    @steps.after.hear_closely
    def _on_step(self, optimizer: object) -> None:
        if self._mode and not torch_distributed.in_backward():
            self._settle(False)

    @forward.began.hear_closely
    def _on_pass(self) -> None:
        if backward.count >= PASSES:
            self._settle(False)

    @run.ended.hear
    def _settle(self, failed: bool) -> None:
        if self._mode:
            torch_cuda.leave(self._mode)
            self._flows, self._mode = [], None
            self.settling.send()

    def _on_operation(self, function: Any, args: Sequence[Any], kwargs: Any, result: object) -> None:
        name = getattr(function, "__name__", "")
        if not forward.is_in_pass or _SHAPED_LIKE.match(name):
            return
        sources = list(tensors_in(list(args[:1]) if name.endswith("_as") or name == "to" else [args, kwargs]))
        given, made = list(_storages(sources)), list(tensors_in([args[0] if name == "__setitem__" else result]))
        for flow in self._flows:
            if any(storage in flow.touched for storage in given):
                flow.was_joined |= bool(_JOINING.fullmatch(name)) and any(each.requires_grad for each in sources)
                flow.has_left_sight |= name in ("numpy", "__array__") or not all(map(is_plain, made))
                flow.touched.update(_storages(made))


class _Following(TorchFunctionMode):
    def __init__(self, follow: Callable[..., object]) -> None:
        super().__init__()
        self._follow = follow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not torch.compiler.is_compiling():
            self._follow(func, args, kwargs, result)
        return result


def _storages(values: object) -> Iterator[torch.UntypedStorage]:
    if not torch_modules.is_transformed():
        yield from (tensor.untyped_storage() for tensor in tensors_in(values) if is_plain(tensor))


def _has_other_modes(stack: Sequence[FrameType]) -> bool:
    """When one of the user's is left, it would take ours off the stack in its place."""
    handlers = (frame.f_code for frame in stack if frame.f_code.co_name == "__torch_function__")
    is_inside = any(not frames.is_plumbing(code.co_filename) for code in handlers)
    return is_inside or any(not type(mode).__module__.startswith("ddp_notebook.") for mode in names.MODE_STACK.value())


dataflow = DataflowTap()
