"""Gives one process the weights that the ranks began with, since a shard or an expert may have its own seed."""

import pickle
import zlib
from collections.abc import Mapping

import torch
from torch import nn

from ddp_notebook._internals import torch_sharding
from ddp_notebook._measuring.log import StepLog
from ddp_notebook._measuring.weights import gathered
from ddp_notebook._protocol.measures import RankPart
from ddp_notebook._taps import definitions


def share_start(log: StepLog, root: nn.Module) -> None:
    """When a model first runs."""
    own = {definitions.bare(name): p for name, p in root.named_parameters() if not nn.parameter.is_lazy(p)}
    shapes = {name: tuple(parameter.shape) for name, parameter in own.items()}
    layout, number = zlib.crc32(ascii(shapes).encode()), len(log.layouts)
    if not own or layout in log.layouts:  # a copy of an earlier model, or its wrapper
        return
    log.layouts.add(layout)
    log.write("shapes", pickle.dumps(shapes))
    parts = [part for part in log.measure.parts if part.model == number]
    name = f"start-of-{number}" if parts else f"start-{layout}"
    if log.measure.role == "ranks":
        _save(log, name, own, parts)
    else:
        _load(log, name, own, parts)
    for layer in root.modules() if parts else ():
        if (held := {id(parameter) for parameter in layer.parameters()}) and held <= log.parts.keys():
            log.divided_layers.update(map(id, layer.modules()))


def _save(log: StepLog, name: str, own: Mapping[str, nn.Parameter], parts: list[RankPart]) -> None:
    """With parts, all of it: one process draws more numbers for its experts, and so others for the layers after."""
    mine = {part.name: part for part in parts if part.rank == log.rank}
    log.parts |= {id(own[key]): [part] for key, part in mine.items()}
    wholes = ((key, gathered(log, p)) for key, p in own.items() if parts or torch_sharding.is_distributed(p))
    if kept := {key: whole.detach().cpu() for key, whole in wholes if not log.rank or key in mine}:
        torch.save(kept, log.measure.file(name, log.rank))


def _load(log: StepLog, name: str, own: Mapping[str, nn.Parameter], parts: list[RankPart]) -> None:
    by_owner = {(part.rank, part.name): part for part in parts}
    for rank in range(log.measure.ranks):
        file = log.measure.file(name, rank, "ranks")
        for key, kept in torch.load(file, mmap=True).items() if file.exists() else ():
            part = by_owner.get((rank, key))
            parameter = own[part.whole if part else key]
            place = torch_sharding.local(parameter).data[part.index if part else ()]
            if part:
                log.parts.setdefault(id(parameter), []).append(part)
                if not torch.equal(place.cpu(), kept):
                    log.remark("other parts", key)
            place.copy_(kept.view_as(place))
