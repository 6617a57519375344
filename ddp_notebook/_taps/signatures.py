"""For each of c10d's operators, what the ranks must agree on. Only that is compared: the rest may rightly differ."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ddp_notebook._internals import torch_distributed
from ddp_notebook._protocol.terms import Terms

_SHOWN = 3
OPERATORS = torch_distributed.C10D_OPERATORS


def compared_tensors(operator: str, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
    return flatten(arguments.get(OPERATORS[operator][1], []))


def signature(
    operator: str, arguments: Mapping[str, Any], tensors: list[torch.Tensor], members: Sequence[int], *, by_nccl: bool
) -> Mapping[str, Any]:
    """As fields of `Called`."""
    return _signature(
        tuple([(tensor.dtype, tensor.shape) for tensor in tensors]),
        members[arguments["root_rank"]] if "root_rank" in arguments else None,
        torch_distributed.reduction_name(arguments["reduce_op"]) if "reduce_op" in arguments else "",
        *_exchange(operator, arguments, len(members), by_nccl),
    )


@functools.lru_cache(maxsize=4096)  # training makes the same collectives in every step
def _signature(
    tensors: tuple[tuple[torch.dtype, torch.Size], ...],
    root: int | None,
    reduction: str,
    sends: tuple[int, ...],
    receives: tuple[int, ...],
) -> Mapping[str, Any]:
    elements = sum(shape.numel() for _, shape in tensors) if tensors and not sends else None
    terms = Terms(tuple(sorted({_name(dtype) for dtype, _ in tensors})), elements, root, reduction)
    shown = ", ".join(_shown(*tensor) for tensor in tensors[:_SHOWN]) + (", ..." if len(tensors) > _SHOWN else "")
    shape = tuple(size for size in tensors[0][1] if size != 1) if len(tensors) == 1 and not sends else ()
    return {"tensors": shown, "terms": terms, "shape": shape, "sends": sends, "receives": receives}


def describe(tensor: torch.Tensor) -> str:
    return _shown(tensor.dtype, tensor.shape)


def _shown(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{_name(dtype)}{list(shape)}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def flatten(nested: Any) -> list[torch.Tensor]:
    if not isinstance(nested, list):
        return [nested]
    return list(itertools.chain.from_iterable(nested)) if nested and isinstance(nested[0], list) else nested


def _exchange(
    operator: str, arguments: Mapping[str, Any], size: int, by_nccl: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The elements sent to and expected from each peer, where those may differ from peer to peer."""
    if operator == "alltoall_base_":
        return (
            _split(arguments["input"], arguments["input_split_sizes"], size),
            _split(arguments["output"], arguments["output_split_sizes"], size),
        )
    if operator in ("alltoall_", "allgather_"):
        sent, received = (tuple(t.numel() for t in flatten(arguments[n])) for n in ("input_tensors", "output_tensors"))
        if operator == "alltoall_":
            return sent, received
        if len(set(received)) > 1 and by_nccl:  # NCCL gathers uneven tensors
            return sent * size, received
    return (), ()


def _split(tensor: torch.Tensor, rows: Sequence[int], size: int) -> tuple[int, ...]:
    if not rows:
        return (tensor.numel() // size,) * size
    return tuple(count * (tensor.numel() // max(len(tensor), 1)) for count in rows)
