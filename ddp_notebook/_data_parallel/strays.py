"""Watches one replica's operations for tensors that are not on its GPU, and remembers where each came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ddp_notebook._data_parallel import lines
from ddp_notebook._data_parallel.devices import place
from ddp_notebook._findings import Location
from ddp_notebook._internals import names, torch_cuda
from ddp_notebook._pretend_gpus import operations
from ddp_notebook._pretend_gpus.operations import Place, tensors_in

_MOST_ORIGINS = 4
_SILENT = frozenset({"untyped_storage", "dim", "size", "get:shape", "get:dtype", "get:device", "get:is_cuda"})


@dataclass(frozen=True, eq=False)
class Stray:
    """A tensor off the replica's GPU that was not computed from another such tensor."""

    tensor: torch.Tensor
    place: Place
    location: Location | None  # where it was made, or else first used
    made_by: str = ""  # the operation; empty where the tensor was there before


@dataclass(frozen=True)
class StrayListener:
    clash: Callable[[Stray, torch.Tensor], None]  # the origin, and the tensor that met the replica's own
    needs_cpu: Callable[[str], None]  # an operation got a GPU tensor where it takes only CPU ones
    moved_parameter: Callable[[torch.Tensor], None]
    wrote: Callable[[torch.Tensor], None]


class Strays(TorchFunctionMode):
    """After a clash it moves the tensor and goes on, so that one run finds every fault."""

    def __init__(self, home: int, listener: StrayListener) -> None:
        self.home, self.listener = home, listener
        self._origins: dict[int, tuple[Any, tuple[Stray, ...]]] = {}

    def known(self, tensor: torch.Tensor) -> tuple[Stray, ...]:
        return self._origins.get(id(torch_cuda.memory_of(tensor)), (None, ()))[1]

    def origins(self, tensor: torch.Tensor) -> tuple[Stray, ...]:
        memory = torch_cuda.memory_of(tensor)
        if id(memory) not in self._origins:
            self._origins[id(memory)] = memory, (Stray(tensor, place(tensor), lines.here()),)
        return self._origins[id(memory)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operations.name_of(func), kwargs or {}
        if name in _SILENT:
            return func(*args, **kwargs)
        if name == "set:data" and isinstance(args[0], nn.Parameter) and place(args[0]) != place(args[1]):
            self.listener.moved_parameter(args[0])
        away = [tensor for tensor in tensors_in((args, kwargs)) if place(tensor) != self.home]
        if away:
            args, kwargs = self._mend(name, args, kwargs)
        args = self._mend_cpu_only(name, args, kwargs)
        if args and isinstance(args[0], torch.Tensor) and (operations.writes_in_place(name) or name == "set:data"):
            self.listener.wrote(args[0])
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            if (there := place(tensor)) != self.home:
                self._trace(tensor, name, [source for source in away if place(source) == there])
        return result

    def _mend(self, name: str, args: Any, kwargs: Any) -> Any:
        together = operations.must_share_a_device(name, args, kwargs, place)
        if len({place(tensor) for tensor in together}) < 2:
            return args, kwargs
        strays = {id(tensor): tensor for tensor in together if place(tensor) != self.home}
        for tensor in strays.values():
            for origin in self.origins(tensor):
                self.listener.clash(origin, tensor)
        return operations.with_tensors((args, kwargs), lambda t: t.to(self.home) if id(t) in strays else t)

    def _mend_cpu_only(self, name: str, args: Any, kwargs: Any) -> Any:
        position = {"numpy": 0, "__array__": 0, names.PACK_SEQUENCES.attribute: 1}.get(name)
        if position is None or place(args[position]) is None:
            return args
        if name != "numpy" or not kwargs.get("force"):
            self.listener.needs_cpu(name)
        return (*args[:position], args[position].cpu(), *args[position + 1 :])

    def _trace(self, tensor: torch.Tensor, name: str, sources: list[torch.Tensor]) -> None:
        inherited = dict.fromkeys(origin for source in sources for origin in self.origins(source))
        memory = torch_cuda.memory_of(tensor)
        if id(memory) not in self._origins:
            origins = tuple(inherited)[:_MOST_ORIGINS] or (Stray(tensor, place(tensor), lines.here(), name),)
            self._origins[id(memory)] = memory, origins
