"""DeepSpeed's engine, with any stage of ZeRO. Its optimizer holds flat copies, so the module's weights are read."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ddp_notebook._internals import names, torch_tensors
from ddp_notebook._parallelisms.base import Claims, Model, Share
from ddp_notebook._parallelisms.graphs import ReadThroughGraphs
from ddp_notebook._parallelisms.models import training
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._taps import channels, listeners
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.run import run

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"


@dataclass(eq=False, kw_only=True)
class EngineModel(Model):
    optimizer: int  # its id
    others: dict[CallId, dict[str, torch.Tensor]]  # experts and shards, by the ranks that must agree on them


class DeepSpeed(ReadThroughGraphs):
    name = "DeepSpeed"

    def __init__(self) -> None:
        super().__init__()
        self._by_engine: dict[int, EngineModel] = {}
        self._is_in_use = False
        self._observe_forward = self.guarded(self._run)

    def install(self) -> None:
        listeners.wrap(f"{_ENGINE}.__init__", self._on_init)
        listeners.wrap(f"{_ENGINE}.forward", self._on_forward)
        self.rest()

    def models(self) -> list[Model]:
        return list(self._by_engine.values())

    def claim(self, claims: Claims) -> None:
        for model in self._by_engine.values():
            if model.optimizer == id(claims.optimizer):
                claims.rest.clear()
                claims.shares += [Share(model, model.key, "step", model.synced)] if model.synced else []
                claims.shares += [Share(model, among, "mesh", held) for among, held in model.others.items()]

    def explain(self, collective: CollectiveCall) -> None:
        """What its experts, pipelines and sequence layers exchange feeds the loss, as the user's own collectives do."""
        if self._is_in_use:
            modules = (str(frame.f_globals.get("__name__")).split(".") for frame in collective.library_frames)
            parts = (path[1:3] for path in modules if path[0] == "deepspeed")
            maker = next((part for part in parts if part[:1] not in (["comm"], ["utils"])), [])
            collective.is_internal |= maker[:1] == ["runtime"] and maker[1:] != ["pipe"]

    def _on_init(self, original: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
        self._is_in_use = True
        original(engine, *args, **kwargs)
        self.guarded(self._follow)(engine)

    def _follow(self, engine: Any) -> None:
        group = names.DEEPSPEED_REPLICAS.of(engine)
        key, by_ranks = channels.next_call_id(channels.of_models(group)), dict[CallId, dict[str, torch.Tensor]]()
        for name, parameter in engine.module.named_parameters():
            self.names[id(parameter)] = name
            among, tensor = _held(engine, parameter, key)
            if parameter.requires_grad and tensor is not None and torch_tensors.is_plain(tensor):
                by_ranks.setdefault(among, {})[name] = tensor
        optimizer = id(names.DEEPSPEED_OPTIMIZER.of(engine))
        model = EngineModel(key, key, key, by_ranks.pop(key, {}), optimizer=optimizer, others=by_ranks)
        model.steps_a_shard = bool(engine.zero_optimization())
        self._by_engine[id(engine)] = model
        weakref.finalize(engine, self.guarded(self._release), id(engine)).atexit = False
        self.wake()
        training.add(model)

    def _release(self, engine: int) -> None:
        if model := self._by_engine.pop(engine, None):
            training.release(model)

    @run.groups_lost.hear
    def _release_all(self) -> None:
        for engine in list(self._by_engine):
            self._release(engine)

    def _on_forward(self, original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._observe_forward(engine, (args, kwargs))
        return original(engine, *args, **kwargs)

    def _run(self, engine: Any, inputs: object) -> None:
        model = self._by_engine.get(id(engine))
        if model and (model.synced or model.others) and torch.is_grad_enabled():
            self.run_forward(model, engine.module, inputs)


def _held(engine: Any, parameter: nn.Parameter, replicas: CallId) -> tuple[CallId, torch.Tensor | None]:
    """What this rank keeps of a parameter between steps, and the ranks that keep the same."""
    if (shard := names.DEEPSPEED_SHARD.of(parameter)) is not None:
        if getattr(shard, "final_location", None) == "nvme":
            outbox.unwatched("The weights that DeepSpeed keeps on disk were not watched.")
            return replicas, None
        return channels.of_this_rank(), shard
    if getattr(parameter, "allreduce", True):
        return replicas, parameter
    group = engine.expert_data_parallel_group[vars(parameter)["group_name"]]
    return channels.of_mesh(tuple(dist.get_process_group_ranks(group))), parameter
