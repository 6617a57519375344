"""The first tensor that a rank puts on each GPU, by each way of getting there."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ddp_notebook import _pretend_gpus
from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.wrong_device import How
from ddp_notebook._internals import torch_cuda
from ddp_notebook._taps import listeners
from ddp_notebook._taps.listeners import Signal, Tap
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_STEPS = 2  # for which every operation on real GPUs is looked at
_MOVES = (torch.Tensor.to, torch.Tensor.cuda)


class DeviceTap(Tap):
    name = "device"

    def __init__(self) -> None:
        self.first_used: Signal[[int, str, How]] = Signal(self)  # a GPU's index, and its name on this machine
        self.left_behind: Signal[[frames.Place]] = Signal(self)  # where a tensor was made that stayed on the CPU
        self._seen: set[tuple[int, How]] = set()
        self._mode: _Arrivals | None = None

    def install(self) -> None:
        if pretence := _pretend_gpus.current:
            pretence.on_arrival, pretence.on_left_behind = self._on_arrival, self.left_behind.send
        elif torch.cuda.device_count() > 1:
            torch_cuda.hear_of_loads(lambda gpu: self._on_arrival(gpu, "loaded"))
            self._mode = _Arrivals(self._on_arrival)
            torch_cuda.enter(self._mode)
            listeners.wrap("torch:compile", self._on_compile)

    @steps.counted.hear_closely
    def _on_step(self) -> None:
        if self._mode and steps.total >= _STEPS:
            self._stop_looking(False)

    @run.closing.hear
    def _stop_looking(self, failed: bool) -> None:
        """A mode slows every operation, and torch.compile would trace it."""
        if self._mode:
            torch_cuda.leave(self._mode)
            self._mode = None

    def _on_compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._stop_looking(False)
        return original(*args, **kwargs)

    def _on_arrival(self, gpu: int, how: How) -> None:
        if (gpu, how) not in self._seen:
            self._seen.add((gpu, how))
            pretence = _pretend_gpus.current
            visible = pretence.devices.names() if pretence else os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            self.first_used.send(gpu, visible[gpu].strip() if gpu < len(visible) and visible[gpu] else str(gpu), how)


class _Arrivals(TorchFunctionMode):
    def __init__(self, on_placement: Callable[[int, How], None]) -> None:
        self._on_placement = on_placement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        device = kwargs.get("device") if kwargs else None
        is_move = func in _MOVES
        if (is_move or device is not None) and isinstance(result, torch.Tensor) and result.is_cuda and result.numel():
            if is_move and result.device == args[0].device:
                return result
            named = device if device is not None else args[1] if args[1:] else None
            is_bare = named is None or (isinstance(named, (str, torch.device)) and torch.device(named).index is None)
            self._on_placement(result.device.index, "default" if is_bare else "named")
        return result


devices = DeviceTap()
