"""Follows every optimizer's steps, and works out which DDP model each one trains."""

import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_notebook._internals import torch_distributed
from ddp_notebook._probes import definitions, digests, seams
from ddp_notebook._probes.base import Probe, Watch
from ddp_notebook._probes.models import Model, Models
from ddp_notebook._probes.replica import Stream
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads

PROBE = "optimizer"
_OWN_RULES = {
    "ZeroRedundancyOptimizer": "under ZeRO, each rank rightly steps only its own shard",
    "PostLocalSGDOptimizer": "under local SGD, replicas rightly drift between averagings",
}
_STEPS_TO_HAND_OVER = 8


@dataclass
class _Plan:
    fingerprint: object
    streams: list[tuple[Model, Stream]]
    is_loose: bool  # it trains no DDP model


class Optimizers(Probe):
    name = PROBE

    def __init__(self, watch: Watch) -> None:
        self._models, self._clock = watch.probe(Models), watch.clock
        self._plans: weakref.WeakKeyDictionary[Any, _Plan] = weakref.WeakKeyDictionary()
        self._timed, self._untimed_steps = 0, _STEPS_TO_HAND_OVER
        self.steps = 0  # of all optimizers
        self.own_copy_at: int | None = None  # the site of the first step, on a rank that has peers

    def install(self) -> None:
        register_optimizer_step_pre_hook(seams.step_hook(PROBE, self._before))
        register_optimizer_step_post_hook(seams.step_hook(PROBE, self._after))

    @seams.guarded(PROBE)
    def _before(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        models = self._models.living()
        fingerprint = [model.key for model in models], [len(group["params"]) for group in optimizer.param_groups]
        if optimizer not in self._plans or self._plans[optimizer].fingerprint != fingerprint:
            self._plans[optimizer] = _Plan(fingerprint, *_streams(optimizer, models))
            if _has_peers():
                self._meet(optimizer)

    def _meet(self, optimizer: torch.optim.Optimizer) -> None:
        trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # Processes that share their parameters' memory, as in Hogwild, need no collective.
        if self.own_copy_at is None and not any(digests.is_plain(p) and p.is_cpu and p.is_shared() for p in trained):
            self.own_copy_at = threads.site()
        if not self._plans[optimizer].streams and not self._models.has_told_of_one:
            outbox.unwatched(
                f"{type(optimizer).__name__} trains parameters that no DistributedDataParallel holds, so their "
                "replicas, gradients and data were not watched."
            )

    @seams.guarded(PROBE)
    def _after(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.steps += 1
        plan = self._plans[optimizer]
        for model, stream in plan.streams:
            if torch_distributed.in_backward():
                model.stop_comparing("the optimizer steps inside backward")
                continue
            model.gradients.settle()
            model.replica.on_step(stream, optimizer)
            if model.gradients.is_fresh and not plan.is_loose:
                model.gradients.on_step()
        # With several optimizers, a step of the first one is a step of the loop.
        if id(optimizer) == self._timed or self._untimed_steps >= _STEPS_TO_HAND_OVER:
            self._timed, self._untimed_steps = id(optimizer), 0
            self._clock.step()
        else:
            self._untimed_steps += 1


def _has_peers() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" or (dist.is_initialized() and dist.get_world_size() > 1)


def _streams(optimizer: torch.optim.Optimizer, models: list[Model]) -> tuple[list[tuple[Model, Stream]], bool]:
    trained = {id(p): p for group in optimizer.param_groups for p in group["params"] if digests.is_plain(p)}
    claimed = {id(parameter) for model in models for parameter in model.module.parameters()}
    strangers = {key: parameter for key, parameter in trained.items() if key not in claimed}
    in_scope = definitions.names_in_scope() if strangers and models else {}
    streams = []
    for model in models:
        own = {n: p for n, p in model.module.named_parameters() if id(p) in trained and n not in model.ignored}
        if not own:
            continue
        for kind in type(optimizer).__mro__:
            if kind.__name__ in _OWN_RULES:
                model.stop_comparing(_OWN_RULES[kind.__name__])
        for position, (key, parameter) in enumerate(strangers.items()):
            own[in_scope.get(key, f"optimizer parameter {position} {list(parameter.shape)}")] = parameter
        streams.append((model, model.replica.stream("step", own)))
    named = {in_scope[key]: parameter for key, parameter in strangers.items() if key in in_scope}
    if streams or not named:
        return streams, False
    # A module of its own with an optimizer of its own may be meant to differ. It is only compared
    # between ranks on which it starts out the same, which the stream's name sees to.
    start = digests.Parameters(list(named.values())).take(whole=True).value
    return [(models[-1], models[-1].replica.stream(f"loose {sum(start)}", named))], True
