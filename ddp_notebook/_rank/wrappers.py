"""Finds what in a live rank's variables holds a process group that is given up, or a model that is replaced."""

import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddp_notebook._internals import interpreter, names, torch_distributed, torch_sharding
from ddp_notebook._probes import shards
from ddp_notebook._protocol.cells import Stale

_MOST_TOLD = 16
_OPTIONS = {
    "device_ids": None,
    "broadcast_buffers": True,
    "find_unused_parameters": False,
    "gradient_as_bucket_view": False,
    "static_graph": False,
}


def retire() -> None:
    """A DDP wrapper lets go of its module, and from now on says what to do."""
    for wrapper in interpreter.instances(DistributedDataParallel):
        if "reducer" in vars(wrapper) and _refuse not in vars(wrapper).values():
            torch_distributed.let_go_of_gradients(wrapper)
            vars(wrapper)["forward"] = _refuse


def stale(variables: Mapping[str, Any]) -> tuple[Stale, ...]:
    """It reads tensors, so no GPU may still be waiting in an old group."""
    parts, found, wrapped = _parts(variables), [], set[int]()
    for path, part in parts:
        if type(part) is DistributedDataParallel and _is_plain(part):
            wrapped.update(map(id, part.parameters()))
            found.append(Stale(path, rewrap=_rewrap(path, part), state=_state([p.grad for p in part.parameters()])))
        elif kind := _kind(part):
            found.append(Stale(path, kind))
    for path, part in parts:
        optimizer = part.optimizer if issubclass(type(part), LRScheduler) else part
        if not _kind(optimizer) and (_weights(optimizer) & wrapped if _is_optimizer(optimizer) else _is_scaler(part)):
            found.append(Stale(path, state=_state(part.state_dict())))
    return tuple(found[:_MOST_TOLD])


def holders(old: object, new: object, variables: Mapping[str, Any]) -> list[str]:
    """The optimizers and wrappers that would go on training a model whose name has passed to another."""
    if not (left := _weights(old) - _weights(new)) or _is_optimizer(old):
        return []
    return [path for path, part in _parts(variables) if (_is_optimizer(part) or _kind(part)) and _weights(part) & left]


def _parts(variables: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each once, under its shortest path."""
    own = {name: value for name, value in variables.items() if not name.startswith("__")}
    found: dict[int, tuple[str, Any]] = {}
    for path, part in (*own.items(), *(pair for name, value in own.items() for pair in _inside(value, name))):
        found.setdefault(id(part), (path, part))
    return list(found.values())


def _is_optimizer(part: object) -> bool:
    return issubclass(type(part), Optimizer)


def _is_scaler(part: object) -> bool:
    return issubclass(type(part), torch.amp.GradScaler)


def _weights(part: Any) -> set[int]:
    if _is_optimizer(part):
        return {id(weight) for group in part.param_groups for weight in group["params"]}
    return set(map(id, part.parameters())) if issubclass(type(part), nn.Module) else set()


def _is_plain(wrapper: DistributedDataParallel) -> bool:
    """Whether a line that wraps its module again leaves nothing out."""
    return wrapper.process_group.size() == int(os.environ["WORLD_SIZE"]) and not names.DDP_COMM_HOOKS.of(wrapper)


def _rewrap(path: str, wrapper: DistributedDataParallel) -> str:
    given = [name for name, default in _OPTIONS.items() if getattr(wrapper, name, default) != default]
    options = "".join(f", {name}={path}.{name}" for name in given)
    return f"{path} = torch.nn.parallel.DistributedDataParallel({path}.module{options})"


def _state(state: Any) -> str:
    def summed(part: Any) -> object:
        if isinstance(part, torch.Tensor):
            return part.detach().abs().sum(dtype=torch.float32).item()
        if isinstance(part, (dict, list, tuple)):
            return [summed(each) for each in (part.values() if isinstance(part, dict) else part)]
        return part if isinstance(part, (int, float, str)) else None

    return str(zlib.crc32(repr(summed(state)).encode()))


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
        "every rank, as in: model = torch.nn.parallel.DistributedDataParallel(model.module)\n"
        "If you have put a new wrapper around this one, the module is model.module.module."
    )
