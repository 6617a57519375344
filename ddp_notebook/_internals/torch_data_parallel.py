"""What DataParallel keeps inside its replicas."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ddp_notebook._internals import names

_REGISTRIES = (names.OWN_PARAMETERS, names.OWN_BUFFERS, names.OWN_MODULES)
_BOOKKEEPING = (names.REPLICA_PARAMETERS, names.IS_REPLICA, *names.FLAT_WEIGHTS)


def is_replica(module: nn.Module) -> bool:
    return bool(vars(module).get(names.IS_REPLICA.attribute))


def is_compiled(value: object) -> bool:
    """Whether `torch.compile` returned this module or function."""
    is_a_module = names.COMPILED_MODULE.attribute in getattr(value, names.OWN_MODULES.attribute, ())
    return is_a_module or names.COMPILED_FUNCTION.attribute in getattr(value, "__dict__", ())


def replica_parameters(replica: nn.Module, recurse: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """What `named_parameters` would yield if a replica's copies were parameters."""
    for prefix, module in replica.named_modules() if recurse else [("", replica)]:
        for name, copy in vars(module).get(names.REPLICA_PARAMETERS.attribute, {}).items():
            yield f"{prefix}.{name}".lstrip("."), copy


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """What DataParallel hands to every replica as it is, hooks included."""
    torchs = {name.attribute for name in _REGISTRIES + _BOOKKEEPING}
    return {name: value for name, value in vars(module).items() if name not in torchs}


def tell_replica_its_device(replica: nn.Module, device: torch.device) -> None:
    """Lightning's own DP strategy, which 2.0 removed, kept `self.device` right on replicas in this way."""
    for module in replica.modules():
        if names.LIGHTNING_DEVICE.attribute in vars(module) and hasattr(module, "training_step"):
            vars(module)[names.LIGHTNING_DEVICE.attribute] = device
