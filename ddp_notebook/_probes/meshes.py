"""Meets models that FSDP2 or tensor parallelism has spread over a mesh, and says what FSDP's collectives are for."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._internals import torch_distributed, torch_sharding, wrapping
from ddp_notebook._probes import channels, seams
from ddp_notebook._probes.base import Watch
from ddp_notebook._probes.gradients import Gradients
from ddp_notebook._probes.layers import Layers
from ddp_notebook._probes.loaders import Loaders
from ddp_notebook._probes.passes import Listener
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Origin

PROBE = "mesh"


class Meshes(Listener):
    name = PROBE

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._loaders = watch.probe(Loaders)
        self.gradients = Gradients(channels.of_mesh((0,)), watch.probe(Layers))
        self.doing: tuple[Origin, str] | None = None  # what FSDP is about, and for which module
        self.ranks: tuple[int, ...] = ()  # those of the latest mesh that was trained
        self._data: CallId | None = None  # the ranks that should each have data of their own

    def install(self) -> None:
        torch_sharding.when_fsdp_loads(self._install_in_fsdp)

    @seams.guarded(PROBE)
    def _install_in_fsdp(self, state: Any, groups: Any) -> None:
        arounds: tuple[Callable[..., Any], ...] = (
            self._on_root,
            functools.partial(self._on_group, "shards"),
            functools.partial(self._on_group, "sharded gradients"),
            self._on_reduce,
        )
        for seam, around in zip(torch_sharding.seams(state, groups), arounds, strict=True):
            wrapping.wrap(seam, functools.partial(_unless_compiled, torch_distributed.untraced(around)))

    def by_replicas(self, parameters: Mapping[str, Any]) -> dict[CallId, dict[str, torch.Tensor]]:
        """DTensors, by the ranks that must agree on them."""
        layouts: dict[object, CallId] = {}
        groups: dict[CallId, dict[str, torch.Tensor]] = {}
        for name, parameter in parameters.items():
            mesh, placements = parameter.device_mesh, parameter.placements
            if (layout := (id(mesh), placements)) not in layouts:
                layouts[layout] = channels.of_mesh(torch_sharding.replicas(mesh, placements) or (dist.get_rank(),))
                self.ranks = torch_sharding.ranks_of(mesh)
            groups.setdefault(layouts[layout], {})[name] = parameter
        if groups and self._data is None:
            self._data = channels.of_mesh((dist.get_rank(),))
            self._loaders.trains(self._data)
        return groups

    @seams.guarded(PROBE)
    def on_backward(self, loss: object) -> None:
        if self._data is not None:
            self.gradients.on_backward()
            self._loaders.trains(self._data)

    def finish(self, *, failed: bool) -> None:
        if failed and self._data is not None:
            self.gradients.report_unapplied()

    def forget_groups(self) -> None:
        self._data, self.ranks = None, ()

    def _on_root(self, original: Callable[..., Any], state: Any, module: Any, args: Any, kwargs: Any) -> Any:
        is_root = not torch_sharding.is_in_forward(state)
        result = original(state, module, args, kwargs)
        if is_root and torch.is_grad_enabled():
            self._observe_root(state, module, (args, kwargs))
        return result

    @seams.guarded(PROBE)
    def _observe_root(self, state: Any, module: torch.nn.Module, inputs: object) -> None:
        if self._passes.backwards < 2 or self._data is None:
            self._data = channels.of_mesh(torch_sharding.data_ranks(state) or (dist.get_rank(),))
            self.ranks = self.ranks or self._data[0].members
        self.gradients.on_inputs(inputs)
        self._passes.on_model(self._data, module, inputs)

    def _on_group(self, origin: Origin, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        outer, self.doing = self.doing, (origin, torch_sharding.group_name(group))
        try:
            return original(group, *args, **kwargs)
        finally:
            self.doing = outer

    def _on_reduce(self, original: Callable[..., Any], parameters: Any, gradients: Any, *args: Any, **kw: Any) -> Any:
        self._observe_gradients(parameters, gradients)
        return original(parameters, gradients, *args, **kw)

    @seams.guarded(PROBE)
    def _observe_gradients(self, parameters: Any, gradients: Any) -> None:
        for parameter, gradient in zip(parameters, gradients, strict=False):
            self.gradients.add(torch_sharding.parameter_name(parameter), gradient)


def _unless_compiled(around: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if torch.compiler.is_compiling() else around(original, *args, **kwargs)
