"""Reads modules and autograd's nodes without running the user's code."""

import math
from typing import Any, Literal

import torch
from torch import nn

from ddp_notebook._internals import names

_MEAN, _SUM = 1, 2
own_dispatch_modes = 0  # an estimate runs inside one


def is_transformed() -> bool:
    """Whether a tracer, a dispatch mode or `torch.func` would take in an operation of ours."""
    is_in_a_mode = names.DISPATCH_MODES.value() > own_dispatch_modes
    return bool(is_in_a_mode or names.TRACING_STATE.value() or names.FUNCTORCH_IS_ACTIVE.value())


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, without those of its children."""
    held = names.OWN_PARAMETERS.of(module) | names.OWN_BUFFERS.of(module)
    return {name: tensor for name, tensor in held.items() if tensor is not None}


def members(module: nn.Module) -> dict[str, Any]:
    """What its attributes are, without running its `__getattr__` or a property."""
    own = vars(module)
    registries = (own.get(name.attribute, {}) for name in (names.OWN_PARAMETERS, names.OWN_BUFFERS, names.OWN_MODULES))
    return own | {name: member for registry in registries for name, member in registry.items()}


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    unsaved = names.UNSAVED_BUFFERS.of(module)
    return {name: buffer for name, buffer in module.named_buffers(recurse=False) if name not in unsaved}


def children(module: nn.Module) -> list[nn.Module]:
    """Also for one whose constructor has not run."""
    held = vars(module).get(names.OWN_MODULES.attribute)
    return [child for child in held.values() if child is not None] if hasattr(held, "values") and held else []


def is_built(module: nn.Module) -> bool:
    return names.OWN_PARAMETERS.attribute in vars(module)


def _saved(node: Any, name: str) -> Any:
    """None where this kind of node saves no such thing. torch's notes on autograd document the prefix."""
    return getattr(node, f"_saved_{name}", None)


def reduction_of(node: Any) -> tuple[Literal["sum", "mean"], float] | None:
    """For a node that makes one number of many: how, and over how many items if it knows."""
    name, code = node.name(), _saved(node, "reduction") or 0
    if code == _MEAN or name.startswith("MeanB"):
        count = _saved(node, "total_weight")
        return "mean", float(_saved(node, "self_sym_numel") or 0 if count is None else count)
    return ("sum", 0.0) if code == _SUM or name.startswith("SumB") else None


def summed_by(node: Any) -> int:
    """How many items a node that sums has added up, or 0."""
    sizes, summed = _saved(node, "self_sym_sizes"), _saved(node, "self")
    return math.prod(sizes) if sizes is not None else summed.numel() if isinstance(summed, torch.Tensor) else 0


def constant_of(node: Any) -> float:
    """The number by which a node multiplies or divides, or 0."""
    is_second = len(node.next_functions) < 2 or node.next_functions[1][0] is None
    other = _saved(node, "other") if is_second else _saved(node, "self") if node.name().startswith("Mul") else None
    return 0.0 if other is None or (isinstance(other, torch.Tensor) and other.numel() != 1) else float(other)
