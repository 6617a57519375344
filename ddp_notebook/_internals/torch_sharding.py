"""The private names behind FSDP2 and DTensor. Neither is imported before the user's code does so."""

import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, Literal

import torch
import wrapt

from ddp_notebook._internals import wrapping

Around = Callable[..., Any]
_PACKAGE = "torch.distributed.fsdp._fully_shard"


def when_fsdp_loads(install: Callable[[Any, Any], object]) -> None:
    """`install` gets the class of a sharded module's state, and the module of its parameter groups."""
    wrapt.register_post_import_hook(
        lambda states: install(states.FSDPState, sys.modules[f"{_PACKAGE}._fsdp_param_group"]),
        f"{_PACKAGE}._fsdp_state",
    )


def seams(state: Any, groups: Any) -> tuple[wrapping.Seam, ...]:
    """Where a root's forward pass begins, a group is gathered, its backward pass ends, and its gradients leave."""
    group = groups.FSDPParamGroup
    return (state, "_root_pre_forward"), (group, "unshard"), (group, "post_backward"), (groups, "foreach_reduce")


def is_in_forward(state: Any) -> bool:
    return state._state_ctx.iter_forward_root is not None


def data_ranks(state: Any) -> tuple[int, ...]:
    """The ranks whose gradients this root averages."""
    for each in state._state_ctx.all_states:
        for group in each._fsdp_param_groups if hasattr(each, "_fsdp_param_groups") else [each._fsdp_param_group]:
            if group is not None:
                return ranks_of(group.mesh_info.mesh)
    return ()


def group_name(group: Any) -> str:
    return str(group._module_fqn or type(group.modules[0]).__name__)


def parameter_name(sharded: Any) -> str:
    return str(sharded._param_fqn)


def is_distributed(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


def local(tensor: Any) -> torch.Tensor:
    """This rank's part, with no collective and no graph."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def replicas(mesh: Any, placements: Sequence[Any]) -> tuple[int, ...]:
    """The ranks that must hold the same part as this one."""
    if (coordinates := mesh.get_coordinate()) is None:
        return ()
    index = tuple(slice(None) if each.is_replicate() else at for each, at in zip(placements, coordinates, strict=True))
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def purpose(stack: Iterable[FrameType]) -> Literal["", "state", "tensor", "legacy"]:
    """Why torch makes a collective from these frames of its own: for a state dict, for a DTensor, or in FSDP1."""
    files = [frame.f_code.co_filename for frame in stack]
    if any("/distributed/checkpoint/" in file or file.endswith("_state_dict_utils.py") for file in files):
        return "state"
    if any("/distributed/tensor/" in file for file in files):
        return "tensor"
    return "legacy" if any("/distributed/fsdp/" in file and "_fully_shard" not in file for file in files) else ""
