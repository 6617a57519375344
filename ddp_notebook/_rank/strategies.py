"""Runs a target under one strategy, and says what a module's run returns."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from ddp_notebook import _data_parallel, _frameworks
from ddp_notebook._data_parallel.host import Host
from ddp_notebook._frameworks.base import Modules
from ddp_notebook._internals import patching
from ddp_notebook._rank.step_limit import StepLimit
from ddp_notebook._results.origin import bases_of
from ddp_notebook._training import batches, steps
from ddp_notebook._training.steps import Batch, TrainingLog


def run_ddp(
    target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], counter: StepLimit, *, device: torch.device
) -> object:
    """Call a function, or train a module as DDP on this rank's share of the batch."""
    if not isinstance(target, nn.Module):
        return counter.call(target, args, kwargs)
    (module, batch), count = _unpack(target, args, kwargs), counter.hand_over(steps.STEPS)
    batch = batches.for_rank(batch, dist.get_rank(), dist.get_world_size())
    with _without_data_parallel():
        if own := _frameworks_way(module):
            return _value(module, batch, own.train(module, batch, device, count, ddp=True))
        parallel = nn.parallel.DistributedDataParallel(module.to(device))
        return _value(module, batch, steps.train(module, parallel, batches.to_device(batch, device), count))


def run_one_process(
    target: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    counter: StepLimit,
    *,
    strategy: Literal["dp", "single"],
    replicas: int,
    device: torch.device,
    host: Host,
) -> object:
    """Run a module or a function on one device, or under DataParallel: the real one where there are GPUs enough."""
    if strategy == "single":
        with _without_data_parallel():
            if isinstance(target, nn.Module):
                return _run_single(*_unpack(target, args, kwargs), device, counter.hand_over(steps.STEPS))
            return counter.call(target, args, kwargs)
    framework = _frameworks.of_trainer(type(getattr(target, "__self__", None)))
    if framework and (first := framework.first_batch(target, args, kwargs)):
        host.note("The Trainer's model was run under DataParallel on its first batch, in place of the whole training.")
        target, args, kwargs = first
    with _data_parallel.watching(replicas, host) as watch:
        if isinstance(target, nn.Module):
            return _run_dp(target, args, kwargs, device, watch, counter.hand_over(steps.STEPS))
        return counter.call(target, args, kwargs)
    return None  # a replica failed, and the findings say why


def _run_single(module: nn.Module, batch: Batch, device: torch.device, count: int) -> object:
    if own := _frameworks_way(module):
        return _value(module, batch, own.train(module, batch, device, count))
    return _value(module, batch, steps.train(module.to(device), module, batches.to_device(batch, device), count))


def _run_dp(
    target: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    device: torch.device,
    watch: _data_parallel.DataParallelWatch,
    count: int,
) -> object:
    module, batch = _unpack(target, args, kwargs)
    wraps_itself = any(isinstance(layer, nn.DataParallel) for layer in target.modules())
    watch.move_to_first_gpu(module)
    if own := _frameworks_way(module):
        return _value(module, batch, own.train(module, batch, device, count, wrap=None if wraps_itself else watch.wrap))
    parallel = target if wraps_itself else watch.wrap(module)
    return _value(module, batch, steps.train(module, parallel, batches.to_device(batch, device), count))


def _unpack(module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[nn.Module, Batch]:
    if isinstance(module, nn.DataParallel):
        module = module.module
    batch = (tuple(args), dict(kwargs))
    return module, own.as_batch(batch) if (own := _frameworks_way(module)) else batch


def _frameworks_way(module: nn.Module) -> Modules | None:
    return _frameworks.ask(lambda framework: framework.modules(bases_of(type(module))))


def _value(module: nn.Module, batch: Batch, done: TrainingLog) -> dict[str, Any]:
    metrics = {"losses": done.losses} | ({"loss": done.losses[-1]} if done.losses else {}) | done.logged
    return {"state_dict": module.state_dict(), "metrics": metrics, "rows": batches.count_rows(batch)}


def _without_data_parallel() -> contextlib.AbstractContextManager[Any]:
    """Make DataParallel call its module as it is, so that a baseline stays on one GPU where there are several."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (first := next(self.module.parameters(), None)) is not None:
            args, kwargs = batches.to_device((args, kwargs), first.device)
        return self.module(*args, **kwargs)

    return patching.replace((nn.DataParallel, "forward"), forward)
