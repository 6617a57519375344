"""The older FullyShardedDataParallel, which flattens the parameters of each unit into one."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._internals import names, torch_sharding
from ddp_notebook._parallelisms.base import Claims, Model, Share
from ddp_notebook._parallelisms.graphs import ReadThroughGraphs
from ddp_notebook._parallelisms.models import training
from ddp_notebook._taps import callers, channels, definitions, listeners
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.run import run

_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel"


class Fsdp1(ReadThroughGraphs):
    """All the units of a rank count as one model."""

    name = "FSDP1"

    def __init__(self) -> None:
        super().__init__()
        self._model: Model | None = None
        self._units: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # inner first: is it a root?
        self._count = 0  # of those that live
        self._observe_forward = self.guarded(self._run)

    def install(self) -> None:
        listeners.wrap(f"{_FSDP}.__init__", self._on_init)
        listeners.wrap(names.FSDP1_ROOT_FORWARD, self._on_forward)
        self.rest()

    def models(self) -> list[Model]:
        return [self._model] if self._model else []

    def claim(self, claims: Claims) -> None:
        if (model := self._model) is None:
            return
        by_replicas: dict[tuple[int, ...], dict[str, torch.Tensor]] = {}
        paths = {id(p): name for unit in self._units for name, p in unit.named_parameters()}
        for unit in self._units:
            ignored = set(map(id, names.FSDP1_IGNORED.of(unit)))
            own = claims.take((paths[id(p)], p) for p in unit.parameters() if id(p) not in ignored)
            for path, parameter in own.items():
                held = by_replicas.setdefault(_replicas(unit), {})
                name = self.names.get(id(parameter), definitions.bare(path))
                held[path if name in held else name] = parameter
        claims.shares += [Share(model, channels.of_mesh(ranks), "mesh", held) for ranks, held in by_replicas.items()]

    def explain(self, collective: CollectiveCall) -> None:
        files = (frame.f_code.co_filename for frame in collective.library_frames)
        is_its = any("/distributed/fsdp/" in file and "_fully_shard" not in file for file in files)
        collective.is_internal |= is_its and not callers.gathers_state(collective.library_frames)

    def _on_init(self, original: Callable[..., None], unit: Any, /, *args: Any, **kwargs: Any) -> None:
        original(unit, *args, **kwargs)
        self.guarded(self._follow)(unit)

    def _follow(self, unit: Any) -> None:
        self._units.update((inner, False) for inner in unit.modules() if inner in self._units)
        self._units[unit], self._count = True, self._count + 1
        if (flat := names.FSDP1_FLAT.of(unit)) is not None:
            first, *others = names.FSDP1_FLATTENED.of(flat)
            self.names[id(flat)] = definitions.bare(first) + (" and what is flattened with it" if others else "")
        weakref.finalize(unit, self.guarded(self._let_go)).atexit = False
        if self._model is None:
            self.wake()
            ranks = channels.of_mesh(_data_ranks(unit))
            self._model = Model(ranks, ranks, ranks)
            if _is_hybrid(unit) and unit.sharding_strategy.name == "NO_SHARD" and len(_replicas(unit)) > 1:
                self._model.unreduced = "alone"
            training.add(self._model)

    def _let_go(self) -> None:
        self._count -= 1
        if not self._count:
            self._release()

    @run.groups_lost.hear
    def _release(self) -> None:
        if model := self._model:
            self._model, model.may_drift = None, True  # its shards may be gone
            training.release(model)

    def _on_forward(self, original: Callable[..., Any], state: Any, unit: Any, args: Any, kwargs: Any) -> Any:
        self._observe_forward(unit, (args, kwargs))
        return original(state, unit, args, kwargs)

    def _run(self, unit: Any, inputs: object) -> None:
        if self._model and self._units.get(unit) and torch.is_grad_enabled():
            self.run_forward(self._model, unit, inputs)


def _is_hybrid(unit: Any) -> bool:
    """As it was asked for. With one rank to shard over, FSDP changes its strategy, but keeps this group."""
    return getattr(unit, names.FSDP1_REPLICAS.attribute, None) is not None or "HYBRID" in unit.sharding_strategy.name


def _replicas(unit: Any) -> tuple[int, ...]:
    """The ranks that hold the same shard as this one."""
    group = names.FSDP1_REPLICAS.of(unit) if _is_hybrid(unit) else unit.process_group
    is_replicated = _is_hybrid(unit) or unit.sharding_strategy.name == "NO_SHARD"
    return tuple(dist.get_process_group_ranks(group)) if is_replicated else (dist.get_rank(),)


def _data_ranks(unit: Any) -> tuple[int, ...]:
    sharers = tuple(dist.get_process_group_ranks(unit.process_group))
    if not _is_hybrid(unit):
        return sharers
    if (mesh := names.FSDP1_MESH.of(unit)) is not None:
        return torch_sharding.ranks_of(mesh)
    size = dist.get_world_size()
    return tuple(range(size)) if len(sharers) * len(_replicas(unit)) == size else sharers
