"""Follows every optimizer's steps, and works out which ranks must agree on what each one trains."""

import os
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_notebook._internals import torch_distributed, torch_sharding
from ddp_notebook._probes import channels, definitions, digests, seams
from ddp_notebook._probes.base import Probe, Watch
from ddp_notebook._probes.meshes import Meshes
from ddp_notebook._probes.models import Model, Models
from ddp_notebook._probes.passes import Passes
from ddp_notebook._probes.replica import Replica, Stream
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
    streams: list[tuple[Model, Stream]] = field(default_factory=list)
    spread: list[tuple[Replica, Stream]] = field(default_factory=list)  # over a mesh, or beside one
    is_loose: bool = True  # it trains no model that is wrapped or spread


class Optimizers(Probe):
    name = PROBE

    def __init__(self, watch: Watch) -> None:
        self._models, self._clock = watch.probe(Models), watch.clock
        self._meshes, self._passes = watch.probe(Meshes), watch.probe(Passes)
        self._plans: weakref.WeakKeyDictionary[Any, _Plan] = weakref.WeakKeyDictionary()
        self._timed, self._untimed_steps = 0, _STEPS_TO_HAND_OVER
        self.steps = 0  # of all optimizers
        self.own_copy_at: int | None = None  # the site of the first step, on a rank that has peers

    def install(self) -> None:
        register_optimizer_step_pre_hook(seams.step_hook(PROBE, self._before))
        register_optimizer_step_post_hook(seams.step_hook(PROBE, self._after))

    def finish(self, *, failed: bool) -> None:
        for plan in list(self._plans.values()):
            for replica, stream in (*plan.spread, *((model.replica, stream) for model, stream in plan.streams)):
                replica.tell_the_untold(stream)

    def begin_again(self) -> None:
        self.own_copy_at, self._untimed_steps = None, _STEPS_TO_HAND_OVER

    def forget_groups(self) -> None:
        self._plans.clear()

    @seams.guarded(PROBE)
    def _before(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        models = self._models.living()
        fingerprint = [model.key for model in models], [len(g["params"]) for g in optimizer.param_groups]
        if optimizer not in self._plans or self._plans[optimizer].fingerprint != fingerprint:
            self._plans[optimizer] = self._plan(optimizer, models, fingerprint)
            if _has_peers():
                self._meet(optimizer)
        plan = self._plans[optimizer]
        if not torch_distributed.in_backward():
            for model, stream in plan.streams:
                model.replica.before_step(stream)
            for replica, stream in plan.spread:
                replica.before_step(stream)

    def _plan(self, optimizer: torch.optim.Optimizer, models: list[Model], fingerprint: object) -> _Plan:
        plan = _Plan(fingerprint)
        rest = {id(p): p for group in optimizer.param_groups for p in group["params"] if _is_readable(p)}
        beside = models[-1] if models else None
        for model in models:
            own = {name: p for name, p in model.module.named_parameters() if rest.pop(id(p), None) is not None}
            if own := {name: parameter for name, parameter in own.items() if name not in model.ignored}:
                beside, plan.is_loose = model, False
                plan.streams.append((model, model.replica.stream("step", own)))
                for kind in type(optimizer).__mro__:
                    if kind.__name__ in _OWN_RULES:
                        model.stop_comparing(_OWN_RULES[kind.__name__])
        is_spread = any(map(torch_sharding.is_distributed, rest.values()))
        if rest and (is_spread or beside or self._meshes.ranks) and not torch_distributed.in_backward():
            self._plan_the_rest(plan, rest, beside)
        return plan

    def _plan_the_rest(self, plan: _Plan, rest: dict[int, torch.Tensor], beside: Model | None) -> None:
        replica = Replica(channels.of_mesh((0,)), {}, self._meshes.gradients)
        is_spread = any(map(torch_sharding.is_distributed, rest.values()))
        for root in definitions.roots() if is_spread else ():
            if any(id(p) in rest and torch_sharding.is_distributed(p) for p in root.parameters()):
                own = {definitions.bare(n): p for n, p in root.named_parameters() if rest.pop(id(p), None) is not None}
                plain = {name: own.pop(name) for name in list(own) if not torch_sharding.is_distributed(own[name])}
                groups = self._meshes.by_replicas(own)
                if plain and self._passes.own_partners.isdisjoint(self._meshes.ranks):
                    groups.setdefault(channels.of_mesh(self._meshes.ranks), {}).update(plain)
                plan.spread += [(replica, replica.stream("mesh", held, among)) for among, held in groups.items()]
                plan.is_loose = False
        among = beside.key if beside else channels.of_mesh(self._meshes.ranks or (dist.get_rank(),))
        if not rest or not self._passes.own_partners.isdisjoint(among[0].members):
            return  # the ranks' own collectives feed the loss, so each may hold a part of its own
        names = definitions.names_in_scope()
        if not plan.is_loose:
            names = {key: f"optimizer parameter {n} {list(p.shape)}" for n, (key, p) in enumerate(rest.items())} | names
        if named := {names[key]: p for key, p in rest.items() if key in names and digests.is_plain(p)}:
            kind = "loose" if plan.is_loose else "beside"
            if beside:
                plan.streams.append((beside, beside.replica.stream(kind, named)))
            else:
                plan.spread.append((replica, replica.stream(kind, named, among)))

    def _meet(self, optimizer: torch.optim.Optimizer) -> None:
        trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # Processes that share their parameters' memory, as in Hogwild, need no collective.
        if self.own_copy_at is None and not any(digests.is_plain(p) and p.is_cpu and p.is_shared() for p in trained):
            self.own_copy_at = threads.site()
        plan = self._plans[optimizer]
        is_stale = self._meshes.ranks and all(parameter.grad is None for parameter in trained)
        if not (plan.streams or plan.spread or is_stale or self._models.has_told_of_one):
            outbox.unwatched(
                f"{type(optimizer).__name__} trains parameters that neither DDP nor a mesh holds, so their "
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
        for replica, stream in plan.spread:
            replica.on_step(stream, optimizer)
        if not plan.is_loose and not torch_distributed.in_backward():
            for gradients in (*(model.gradients for model, _ in plan.streams), self._meshes.gradients):
                if gradients.is_fresh or (plan.spread and gradients is self._meshes.gradients):
                    gradients.on_step()
        # With several optimizers, a step of the first one is a step of the loop.
        if id(optimizer) == self._timed or self._untimed_steps >= _STEPS_TO_HAND_OVER:
            self._timed, self._untimed_steps = id(optimizer), 0
            self._clock.step()
        else:
            self._untimed_steps += 1
        self._passes.on_step(optimizer)


def _has_peers() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" or (dist.is_initialized() and dist.get_world_size() > 1)


def _is_readable(parameter: torch.Tensor) -> bool:
    return digests.is_plain(torch_sharding.local(parameter))
