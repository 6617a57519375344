"""Finds what in a live rank's variables holds a process group, when all groups are about to be given up."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._internals import interpreter, torch_distributed, torch_sharding
from ddp_notebook._probes import shards

_MOST_TOLD = 8


def retire(variables: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """Each one's path and kind. A DDP wrapper lets go of its module, and from now on says what to do."""
    for wrapper in interpreter.instances(DistributedDataParallel):
        if "reducer" in vars(wrapper) and _refuse not in vars(wrapper).values():
            torch_distributed.let_go_of_gradients(wrapper)
            vars(wrapper)["forward"] = _refuse
    found: dict[int, tuple[str, str]] = {}
    own = {name: value for name, value in variables.items() if not name.startswith("__")}
    for path, part in (*own.items(), *(pair for name, value in own.items() for pair in _inside(value, name))):
        if kind := _kind(part):
            found.setdefault(id(part), (path, kind))
    return tuple(found.values())[:_MOST_TOLD]


def _inside(value: object, name: str) -> Iterator[tuple[str, object]]:
    if type(value) is dict:
        yield from ((f"{name}[{key!r}]", part) for key, part in list(value.items())[:64] if type(key) in (str, int))
    elif not _kind(value):
        yield from (pair for pair in shards.parts(value, name) if "._" not in pair[0])
    if issubclass(type(value), nn.Module) and isinstance(value, nn.Module) and not _kind(value):
        yield from ((f"{name}.{path}", child) for path, child in value.named_children())


def _kind(part: Any) -> str:
    kind, legacy = type(part), vars(sys.modules.get("torch.distributed.fsdp", sys)).get("FullyShardedDataParallel", ())
    if issubclass(kind, DistributedDataParallel):
        return "DistributedDataParallel"
    if issubclass(kind, nn.Module):
        is_spread = any(map(torch_sharding.is_distributed, part.parameters()))
        return "sharded model" if is_spread or issubclass(kind, legacy) else ""
    if issubclass(kind, (dist.ProcessGroup, DeviceMesh)):
        return kind.__name__
    return kind.__name__ if kind.__name__ == "ZeroRedundancyOptimizer" else ""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "This DistributedDataParallel was made before the ranks got a new process group. Wrap its module again, on "
        "every rank, as in: model = torch.nn.parallel.DistributedDataParallel(model.module)"
    )
