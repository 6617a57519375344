"""Reports the first tensor that a rank puts on each GPU, by each way of getting there."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from ddp_notebook import _pretend_gpus
from ddp_notebook._code import frames, sources
from ddp_notebook._diagnose.faults.wrong_device import How, Landed, LeftBehind
from ddp_notebook._internals import torch_cuda
from ddp_notebook._probes import seams
from ddp_notebook._probes.base import Probe, Watch
from ddp_notebook._probes.optimizers import Optimizers
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads

PROBE = "device"
_STEPS = 2  # for which every operation on real GPUs is looked at
_MOVES = (torch.Tensor.to, torch.Tensor.cuda)


class Landings(Probe):
    name = PROBE

    def __init__(self, watch: Watch) -> None:
        self._optimizers = watch.probe(Optimizers)
        self._seen: set[tuple[int, How]] = set()
        self._mode = _Arrivals(self._landed)

    def install(self) -> None:
        if pretence := _pretend_gpus.current:
            pretence.on_landing, pretence.on_left_behind = self._landed, self._left_behind
        elif torch.cuda.device_count() > 1:
            torch_cuda.hear_of_loads(lambda gpu: self._landed(gpu, "loaded"))
            torch_cuda.enter(self._mode)
            seams.wrap((torch, "compile"), self._on_compile)
            register_optimizer_step_post_hook(seams.step_hook(PROBE, self._after_step))

    def finish(self, *, failed: bool) -> None:
        self._stop_looking()

    def rest(self, *, failed: bool) -> None:
        """The first steps may be in a later cell."""

    def _after_step(self, *_: object) -> None:
        if self._optimizers.steps == _STEPS:
            self._stop_looking()

    def _stop_looking(self) -> None:
        """A mode slows every operation, and torch.compile would trace it."""
        torch_cuda.leave(self._mode)

    def _on_compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._stop_looking()
        return original(*args, **kwargs)

    def _landed(self, gpu: int, how: How) -> None:
        if (gpu, how) not in self._seen:
            self._seen.add((gpu, how))
            self._report(gpu, how)

    @seams.guarded(PROBE)
    def _report(self, gpu: int, how: How) -> None:
        visible = (
            _pretend_gpus.current.devices.names()
            if _pretend_gpus.current
            else os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        )
        name = visible[gpu].strip() if gpu < len(visible) and visible[gpu] else gpu
        identity = f"{os.environ.get('GROUP_RANK', 0)}/{name}"
        outbox.send(Landed(gpu, identity, how, str(gpu) == os.environ.get("LOCAL_RANK"), threads.site()))

    @seams.guarded(PROBE)
    def _left_behind(self, origin: frames.Place) -> None:
        outbox.send(LeftBehind(sources.locate(*origin)))


class _Arrivals(TorchFunctionMode):
    def __init__(self, on_landing: Callable[[int, How], None]) -> None:
        self._on_landing = on_landing

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        device = kwargs.get("device") if kwargs else None
        is_move = func in _MOVES
        if (is_move or device is not None) and isinstance(result, torch.Tensor) and result.is_cuda and result.numel():
            if is_move and result.device == args[0].device:
                return result
            named = device if device is not None else args[1] if args[1:] else None
            is_bare = named is None or (isinstance(named, (str, torch.device)) and torch.device(named).index is None)
            self._on_landing(result.device.index, "default" if is_bare else "named")
        return result
