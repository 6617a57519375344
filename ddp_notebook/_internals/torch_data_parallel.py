"""What DataParallel keeps inside its replicas."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ddp_notebook._internals import names

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = ("_former_parameters", "_is_replica", "_flat_weights", "_flat_weight_refs", "_flat_weights_names")


def is_replica(module: nn.Module) -> bool:
    return bool(vars(module).get(names.IS_REPLICA.attribute))


def is_compiled(value: object) -> bool:
    """Whether `torch.compile` returned this module or function."""
    return "_orig_mod" in getattr(value, "_modules", ()) or "_torchdynamo_orig_callable" in getattr(
        value, "__dict__", ()
    )


def replica_parameters(replica: nn.Module, recurse: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """What `named_parameters` would yield if a replica's copies were parameters."""
    for prefix, module in replica.named_modules() if recurse else [("", replica)]:
        for name, copy in vars(module).get(names.REPLICA_PARAMETERS.attribute, {}).items():
            yield f"{prefix}.{name}".lstrip("."), copy


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """What DataParallel hands to every replica as it is, hooks included."""
    return {name: value for name, value in vars(module).items() if name not in _REGISTRIES + _BOOKKEEPING}


def tell_replica_its_device(replica: nn.Module, device: torch.device) -> None:
    """Lightning's own DP strategy, which 2.0 removed, kept `self.device` right on replicas in this way."""
    for module in replica.modules():
        if "_device" in vars(module) and hasattr(module, "training_step"):
            vars(module)["_device"] = device
