"""Joins the ranks' pieces of the parameters that FSDP1 has flattened."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ddp_notebook._frameworks.base import loaded
from ddp_notebook._internals import names


class FlatShard(NamedTuple):
    group: dist.ProcessGroup
    size: int | None  # of a flat parameter without its padding; the pieces of an original one have none

    def whole(self, part: torch.Tensor | None) -> torch.Tensor | None:
        parts: list[Any] = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(
            parts, None if part is None else part.detach().flatten().to("cpu", copy=True), self.group
        )
        pieces = [piece for piece in parts if piece is not None]
        return torch.cat(pieces)[: self.size] if pieces else None


def shards(root: nn.Module) -> dict[int, FlatShard]:
    """By the id of each parameter. Inner units come later, and take theirs back."""
    kinds, found = loaded(["torch.distributed.fsdp:FullyShardedDataParallel"]), {}
    units: list[Any] = [module for module in root.modules() if isinstance(module, kinds)]
    for unit in units:
        for parameter in unit.parameters() if unit.sharding_strategy.name != "NO_SHARD" else ():
            if names.FSDP1_IS_FLATTENED.of(parameter):
                shape = names.FSDP1_UNPADDED.of(parameter)
                found[id(parameter)] = FlatShard(unit.process_group, shape and shape.numel())
    return found
