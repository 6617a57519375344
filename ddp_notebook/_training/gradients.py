"""What `compare` measures: the first step's loss and gradients, small enough to send for any model."""

import contextlib
import inspect
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

PLAN = "__ddp_notebook_plan__"  # the keyword under which `compare` sends a `Plan` along with the batch
_BUCKETS = 251  # a prime, so that no usual row length folds onto itself
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


@dataclass(frozen=True)
class Plan:
    """Asks for the first step's gradients in a module's value.

    `calm` measures them with dropout and BatchNorm switched off, and does not train. A single process
    then also measures each share that `nprocs` ranks or replicas would get.
    """

    calm: bool = False
    nprocs: int = 1


def sketch(module: nn.Module) -> dict[str, torch.Tensor]:
    """Each gradient, folded with random signs into a few numbers.

    Folding is linear and nearly keeps lengths, so sums and distances of sketches stand for those of gradients.
    """
    return {name: _fold(parameter.grad) for name, parameter in module.named_parameters() if parameter.requires_grad}


def tolerance(module: nn.Module) -> float:
    """The relative distance between two gradients that rounding alone may give. On a GPU, cuDNN rounds to TF32."""
    weights = list(module.parameters())
    if any(weight.element_size() < 4 for weight in weights):
        return 5e-2
    return 1e-2 if torch.cuda.is_initialized() else 1e-3


def random_state() -> object:
    """Changes when torch, Python or NumPy draws a number from its global generator."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    numpy = sys.modules.get("numpy.random")
    return [state.tolist() for state in states], random.getstate(), numpy and pickle.dumps(numpy.get_state())


def _fold(gradient: torch.Tensor | None) -> torch.Tensor:
    if gradient is None:
        return torch.zeros(_BUCKETS, dtype=torch.float64)
    dense = gradient.detach().to_dense()
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten().cpu().float()
    rows = functional.pad(flat, (0, -len(flat) % _BUCKETS)).view(-1, _BUCKETS)
    signs = torch.randint(2, (len(rows),), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    return (signs.float() @ rows).double()


@contextlib.contextmanager
def calm(module: nn.Module) -> Iterator[set[str]]:
    """Switch off what rightly makes a row's result depend on its share. Yields the names of what was active."""
    active: set[str] = set()
    attention, batch_norm = functional.scaled_dot_product_attention, functional.batch_norm

    def without_dropout(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.arguments["training"] and bound.arguments["p"]:
                active.add("dropout")
            return bound.arguments["input"]

        return call

    def attend(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *rest: Any, **named: Any
    ) -> Any:
        if dropout_p:
            active.add("dropout")
        return attention(query, key, value, attn_mask, 0.0, *rest, **named)

    def normalise(
        input: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        *rest: Any,
        **named: Any,
    ) -> Any:
        if training:
            active.add("BatchNorm")
            running_mean, running_var = input.new_zeros(input.shape[1]), input.new_ones(input.shape[1])
        return batch_norm(input, running_mean, running_var, weight, bias, False, *rest, **named)

    for layer in module.modules():
        if isinstance(layer, nn.RNNBase) and layer.training and layer.dropout:
            layer.dropout = 0.0
            active.add("dropout")
        elif isinstance(layer, nn.SyncBatchNorm) and layer.training:
            layer.eval()
            active.add("BatchNorm")
    replacements: dict[str, Any] = {name: without_dropout(getattr(functional, name)) for name in _DROPOUTS}
    with mock.patch.multiple(functional, scaled_dot_product_attention=attend, batch_norm=normalise, **replacements):
        yield active
