"""What `compare` measures: gradients that are small enough to send for any model, with chance switched off."""

import contextlib
import functools
import inspect
import pickle
import random
import re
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
_DROPPING = re.compile(r"(Dropout(\dd)?|DropPath|DropConnect|StochasticDepth)$")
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
    return {name: fold(each.grad).cpu().double() for name, each in module.named_parameters() if each.requires_grad}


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
    return [bytes(state.tolist()) for state in states], random.getstate(), numpy and pickle.dumps(numpy.get_state())


def fold(tensor: torch.Tensor | None) -> torch.Tensor:
    """On the tensor's own device."""
    if tensor is None:
        return torch.zeros(_BUCKETS)
    dense = tensor.detach().to_dense()
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten().float()
    rows, rest = divmod(len(flat), _BUCKETS)
    folded = functional.pad(flat[len(flat) - rest :], (0, _BUCKETS - rest))
    if rows:
        with torch.autocast(flat.device.type, enabled=False):
            folded += _signs(rows, flat.device) @ flat[: len(flat) - rest].view(rows, _BUCKETS)
    return folded


@functools.lru_cache(maxsize=256)
def _signs(count: int, device: torch.device) -> torch.Tensor:
    drawn = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (drawn * 2 - 1).to(device, torch.float32)


@contextlib.contextmanager
def calm(module: nn.Module) -> Iterator[set[str]]:
    """Switch off what rightly makes a row's result depend on its share. Yields the names of what was active."""
    active: set[str] = set()
    for layer in module.modules():
        calm_layer(layer, active.add, norms=True)
    with calm_functions(active.add, norms=True):
        yield active


def calm_layer(layer: nn.Module, on_calming: Callable[[str], object], *, norms: bool) -> None:
    """For layers that do not go through `calm_functions`."""
    if not layer.training:
        return
    if isinstance(layer, nn.RNNBase) and layer.dropout:
        layer.dropout = 0.0
        on_calming("dropout")
    elif isinstance(layer, nn.SyncBatchNorm) and norms:
        layer.eval()
        on_calming("BatchNorm")
    elif _DROPPING.search(type(layer).__name__) and type(layer).__module__ != nn.Dropout.__module__:
        layer.training = False
        on_calming("dropout")


def calm_functions(on_calming: Callable[[str], object], *, norms: bool) -> contextlib.AbstractContextManager[object]:
    attention, batch_norm = functional.scaled_dot_product_attention, functional.batch_norm

    def without_dropout(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        signature = inspect.signature(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.arguments["training"] and bound.arguments["p"]:
                on_calming("dropout")
            return bound.arguments["input"]

        return call

    def attend(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *rest: Any, **named: Any
    ) -> Any:
        if dropout_p:
            on_calming("dropout")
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
            on_calming("BatchNorm")
            running_mean, running_var = input.new_zeros(input.shape[1]), input.new_ones(input.shape[1])
        return batch_norm(input, running_mean, running_var, weight, bias, False, *rest, **named)

    replacements: dict[str, Any] = {name: without_dropout(getattr(functional, name)) for name in _DROPOUTS}
    replacements |= {"scaled_dot_product_attention": attend} | ({"batch_norm": normalise} if norms else {})
    patch: contextlib.AbstractContextManager[object] = mock.patch.multiple(functional, **replacements)
    return patch
