"""Models that FSDP2 or tensor parallelism has spread over a mesh."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._internals import names, patching, torch_compiler, torch_distributed, torch_sharding
from ddp_notebook._parallelisms.base import Claims, Model, Parallelism, Share
from ddp_notebook._parallelisms.models import training
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Origin
from ddp_notebook._taps import channels, definitions
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.run import run


class DTensors(Parallelism):
    """All that a rank trains on meshes counts as one model."""

    name = "mesh"

    def __init__(self) -> None:
        self._model: Model | None = None
        self._doing: tuple[Origin, str] | None = None  # what FSDP is about, and for which module
        self._reducing = 0  # a checksum of the names of the parameters that got a gradient
        self._observe_root, self._observe_gradients = self.guarded(self._run_root), self.guarded(self._tell_gradients)
        self._is_root, self._name_of = self.guarded(torch_sharding.is_root), self.guarded(torch_sharding.group_name)

    def install(self) -> None:
        patching.when_imported(names.FSDP_ROOT_FORWARD.module, self.guarded(self._install_in_fsdp))

    def _install_in_fsdp(self, _: object) -> None:
        arounds: dict[Any, patching.Around] = {
            names.FSDP_ROOT_FORWARD: self._on_root,
            names.FSDP_UNSHARD: functools.partial(self._on_group, "shards"),
            names.FSDP_POST_BACKWARD: functools.partial(self._on_group, "sharded gradients"),
            names.FSDP_REDUCE: self._on_reduce,
        }
        for name, around in arounds.items():
            name.require()
            patching.wrap(name, functools.partial(_unless_compiled, around))

    def models(self) -> list[Model]:
        return [self._model] if self._model else []

    def claim(self, claims: Claims) -> None:
        if torch_distributed.in_backward() or not any(map(torch_sharding.is_distributed, claims.rest.values())):
            return
        for root in definitions.roots():
            if any(id(p) in claims.rest and torch_sharding.is_distributed(p) for p in root.parameters()):
                own = claims.take((definitions.bare(name), parameter) for name, parameter in root.named_parameters())
                plain = {name: own.pop(name) for name in list(own) if not torch_sharding.is_distributed(own[name])}
                model, groups = self._by_replicas(own)
                if plain and training.own_partners.isdisjoint(model.ranks[0].members):
                    groups.setdefault(model.ranks, {}).update(plain)
                elif plain:
                    claims.shares.append(Share(model, channels.of_this_rank(), "own", plain))
                claims.shares += [Share(model, among, "mesh", held) for among, held in groups.items()]
                claims.models += [] if model in claims.models else [model]

    def explain(self, collective: CollectiveCall) -> None:
        if self._doing:
            (collective.origin, collective.subject), collective.is_routine = self._doing, True
            collective.parameters = self._reducing if collective.origin == "sharded gradients" else 0
        elif collective.is_made_in("/distributed/tensor/"):
            collective.origin = "tensor"
        elif not self.is_up and collective.is_made_in("_fully_shard"):
            collective.is_internal = True

    def _by_replicas(self, parameters: Mapping[str, Any]) -> tuple[Model, dict[CallId, dict[str, torch.Tensor]]]:
        """DTensors, by the ranks that must agree on them."""
        if (model := self._model) is None:  # no FSDP has run, so every rank may have the same data
            training.run_backward(model := self._meet(()))
        layouts: dict[object, CallId] = {}
        groups: dict[CallId, dict[str, torch.Tensor]] = {}
        for name, parameter in parameters.items():
            mesh, placements = parameter.device_mesh, parameter.placements
            if (layout := (id(mesh), placements)) not in layouts:
                layouts[layout] = _these(torch_sharding.replicas(mesh, placements))
                model.ranks = _these(torch_sharding.ranks_of(mesh))
            groups.setdefault(layouts[layout], {})[name] = parameter
        return model, groups

    def _meet(self, data_ranks: Sequence[int]) -> Model:
        self._model = Model(channels.of_mesh((0,)), _these(data_ranks), _these(data_ranks))
        training.add(self._model)
        return self._model

    @backward.beginning.hear
    def _on_backward(self, losses: object) -> None:
        if self._model:
            training.run_backward(self._model)

    @run.groups_lost.hear
    def _forget(self) -> None:
        if model := self._model:
            self._model, model.may_drift = None, True  # there is nobody left to compare it with
            training.release(model)

    def _on_root(self, original: Callable[..., Any], state: Any, module: Any, args: Any, kwargs: Any) -> Any:
        is_root = self._is_root(state)
        result = original(state, module, args, kwargs)
        if is_root and torch.is_grad_enabled():
            self._observe_root(state, module, (args, kwargs))
        return result

    def _run_root(self, state: Any, module: torch.nn.Module, inputs: object) -> None:
        model = self._model or self._meet(torch_sharding.data_ranks(state))
        if backward.count < 2:
            model.data = _these(torch_sharding.data_ranks(state))
        training.run_forward(model, module, inputs)

    def _on_group(self, origin: Origin, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        outer, self._doing = self._doing, (origin, self._name_of(group) or "")
        try:
            return original(group, *args, **kwargs)
        finally:
            self._doing = outer

    def _on_reduce(self, original: Callable[..., Any], parameters: Any, gradients: Any, *args: Any, **kw: Any) -> Any:
        self._observe_gradients(parameters, gradients)
        return original(parameters, gradients, *args, **kw)

    def _tell_gradients(self, parameters: Any, gradients: Any) -> None:
        paths = [str(names.FSDP_PARAMETER_NAME.of(parameter)) for parameter in parameters]
        self._reducing = zlib.crc32(" ".join(paths).encode())
        if model := self._model:
            for path, gradient in zip(paths, gradients, strict=False):
                training.gradient.send(model, path, gradient)


def _these(ranks: Sequence[int]) -> CallId:
    return channels.of_mesh(tuple(ranks) or (dist.get_rank(),))


@torch_compiler.skip
def _unless_compiled(around: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if torch.compiler.is_compiling() else around(original, *args, **kwargs)
