"""Tensors that share a parameter's memory, until a move to the GPU gives the parameter new memory."""

from collections.abc import Iterator

import torch
from torch import nn

from ddp_notebook._data_parallel import holders
from ddp_notebook._findings import Finding
from ddp_notebook._internals import torch_cuda


def find(model: nn.Module) -> dict[str, str]:
    """The path of each alias, with that of its parameter. Ask before the model is moved."""
    parameters: dict[int, list[tuple[str, torch.Tensor]]] = {}
    aliases = {}
    for path, tensor in _candidates(model):
        sharing = parameters.setdefault(id(torch_cuda.memory_of(tensor)), [])
        if any(other is tensor for _, other in sharing):
            continue  # tied weights are one object, and move together
        if owner := next((name for name, other in sharing if _overlap(tensor, other)), None):
            aliases[path] = owner
        elif isinstance(tensor, nn.Parameter):
            sharing.append((path, tensor))
    return aliases


def left_behind(alias: str, parameter: str) -> Finding:
    return Finding(
        "data-alias",
        "warning",
        f"{alias} is an alias of {parameter}.data, and a move to the GPU parts them.\n"
        "The parameter gets new memory there, so the alias no longer follows it as it trains.",
        "Read the parameter itself where it is needed. To tie two weights, assign the same Parameter to both, "
        "as in decoder.weight = encoder.weight.",
        paths=(alias,),
    )


def _candidates(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    tensors = [entry for entry in holders.registered(model) if not nn.parameter.is_lazy(entry[1])]
    yield from sorted(tensors, key=lambda entry: not isinstance(entry[1], nn.Parameter))
    for path, value in holders.attributes(model):
        if not callable(value):
            yield from ((held.path, held.tensor) for held in holders.references(path, value) if held.through is None)


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Parameters may lie side by side in one block, as an RNN's do."""
    if not (one.numel() and other.numel() and one.layout == other.layout == torch.strided):
        return False
    return one.data_ptr() < _end(other) and other.data_ptr() < _end(one)


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()
