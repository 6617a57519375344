"""Reads FSDP2's state, DTensors and meshes."""

from collections.abc import Sequence
from typing import Any

import torch

from ddp_notebook._internals import names


def is_root(state: Any) -> bool:
    """Asked before its forward pass begins."""
    return names.FSDP_CONTEXT.of(state).iter_forward_root is None


def data_ranks(state: Any) -> tuple[int, ...]:
    """The ranks whose gradients this root averages."""
    for each in names.FSDP_CONTEXT.of(state).all_states:
        groups = names.FSDP_GROUPS.of(each)
        for group in [names.FSDP_GROUP.of(each)] if groups is None else groups:
            if group is not None:
                return ranks_of(group.mesh_info.mesh)
    return ()


def group_name(group: Any) -> str:
    return str(names.FSDP_MODULE_NAME.of(group) or type(group.modules[0]).__name__)


def is_distributed(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


def local(tensor: Any) -> torch.Tensor:
    """This rank's part, with no collective and no graph."""
    return names.LOCAL_TENSOR.of(tensor) if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def replicas(mesh: Any, placements: Sequence[Any]) -> tuple[int, ...]:
    """The ranks that must hold the same part as this one."""
    if (coordinates := mesh.get_coordinate()) is None:
        return ()
    index = tuple(slice(None) if each.is_replicate() else at for each, at in zip(placements, coordinates, strict=True))
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))
