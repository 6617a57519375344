"""Runs a target under one strategy, and says what a module's run returns."""

import contextlib
import functools
from collections.abc import Callable, Mapping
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
from ddp_notebook._training import batches, gradients, steps
from ddp_notebook._training.steps import Batch, Steps

Train = Callable[[Batch, int], Steps]  # the second argument is the number of steps


def run_ddp(
    target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], counter: StepLimit, *, device: torch.device
) -> object:
    """Call a function, or train a module as DDP on this rank's share of the batch."""
    if not isinstance(target, nn.Module):
        return counter.call(target, args, kwargs)
    (module, batch, plan), length = _unpack(target, args, kwargs), counter.hand_over(steps.STEPS)
    batch = batches.for_rank(batch, dist.get_rank(), dist.get_world_size())

    def train(batch: Batch, count: int) -> Steps:
        if own := _frameworks_way(module):
            return own.train(module, batch, device, count, ddp=True)
        parallel = nn.parallel.DistributedDataParallel(module.to(device))
        return steps.train(module, parallel, batches.to_device(batch, device), count, gradients.sketch)

    with _without_data_parallel():
        return _value(module, train, batch, plan, length)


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


def _run_single(
    module: nn.Module, batch: Batch, plan: gradients.Plan | None, device: torch.device, length: int
) -> object:
    def train(batch: Batch, count: int) -> Steps:
        if own := _frameworks_way(module):
            return own.train(module, batch, device, count)
        return steps.train(module.to(device), module, batches.to_device(batch, device), count, gradients.sketch)

    value = _value(module, train, batch, plan, length)
    if plan and plan.calm and (rows := value["rows"]):

        @functools.cache
        def measure(*shares: int) -> list[dict[str, Any]]:
            pieces = [batches.share(batch, list(shares), index) for index, size in enumerate(shares) if size]
            return [_value(module, train, piece, plan, length) for piece in pieces]

        value["shares"] = {
            "dp": measure(*batches.chunk_shares(rows, plan.nprocs)),
            "ddp": measure(*batches.even_shares(rows, plan.nprocs)),
        }
    return value


def _run_dp(
    target: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    device: torch.device,
    watch: _data_parallel.DataParallelWatch,
    length: int,
) -> object:
    module, batch, plan = _unpack(target, args, kwargs)
    wraps_itself = any(isinstance(layer, nn.DataParallel) for layer in target.modules())

    def train(batch: Batch, count: int) -> Steps:
        watch.move_to_first_gpu(module)
        if own := _frameworks_way(module):
            return own.train(module, batch, device, count, wrap=None if wraps_itself else watch.wrap)
        parallel = target if wraps_itself else watch.wrap(module)
        return steps.train(module, parallel, batches.to_device(batch, device), count, gradients.sketch)

    return _value(module, train, batch, plan, length)


def _unpack(
    module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[nn.Module, Batch, gradients.Plan | None]:
    named = dict(kwargs)
    plan = named.pop(gradients.PLAN, None)
    if isinstance(module, nn.DataParallel):
        module = module.module
    batch = (tuple(args), named)
    return module, own.as_batch(batch) if (own := _frameworks_way(module)) else batch, plan


def _frameworks_way(module: nn.Module) -> Modules | None:
    return _frameworks.ask(lambda framework: framework.modules(bases_of(type(module))))


def _value(module: nn.Module, train: Train, batch: Batch, plan: gradients.Plan | None, length: int) -> dict[str, Any]:
    if plan is None or not plan.calm:
        done = train(batch, length)
        value: dict[str, Any] = {"state_dict": module.state_dict()}
    else:
        before = gradients.random_state()
        with gradients.calm(module) as switched_off:
            done = train(batch, 0)
        value = {"switched_off": sorted(switched_off), "drew_random_numbers": gradients.random_state() != before}
    metrics = {"losses": done.losses} | ({"loss": done.losses[-1]} if done.losses else {}) | done.logged
    value |= {"metrics": metrics, "rows": batches.count_rows(batch)}
    return value | ({"sketches": done.gradients, "tolerance": gradients.tolerance(module)} if plan else {})


def _without_data_parallel() -> contextlib.AbstractContextManager[Any]:
    """Make DataParallel call its module as it is, so that a baseline stays on one GPU where there are several."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (first := next(self.module.parameters(), None)) is not None:
            args, kwargs = batches.to_device((args, kwargs), first.device)
        return self.module(*args, **kwargs)

    return patching.replace((nn.DataParallel, "forward"), forward)
