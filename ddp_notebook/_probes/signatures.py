"""For each of c10d's operators, what the ranks must agree on. Only that is compared: the rest may rightly differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ddp_notebook._internals import torch_distributed
from ddp_notebook._protocol.terms import Terms

_SHOWN = 3
OPERATORS = torch_distributed.C10D_OPERATORS


@dataclass(frozen=True)
class Signature:
    tensors: str
    terms: Terms
    shape: tuple[int, ...]
    sends: tuple[int, ...]
    receives: tuple[int, ...]


def compared_tensors(operator: str, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
    return flatten(arguments.get(OPERATORS[operator][1], []))


def signature(
    operator: str, arguments: Mapping[str, Any], members: Sequence[int], *, by_nccl: bool = False
) -> Signature:
    tensors = compared_tensors(operator, arguments)
    sends, receives = _exchange(operator, arguments, len(members), by_nccl)
    terms = Terms(
        tuple(sorted({_dtype(tensor) for tensor in tensors})),
        sum(tensor.numel() for tensor in tensors) if tensors and not sends else None,
        members[arguments["root_rank"]] if "root_rank" in arguments else None,
        torch_distributed.reduction_name(arguments["reduce_op"]) if "reduce_op" in arguments else "",
    )
    shown = ", ".join(map(describe, tensors[:_SHOWN])) + (", ..." if len(tensors) > _SHOWN else "")
    shape = tuple(size for size in tensors[0].shape if size != 1) if len(tensors) == 1 and not sends else ()
    return Signature(shown, terms, shape, sends, receives)


def describe(tensor: torch.Tensor) -> str:
    return f"{_dtype(tensor)}{list(tensor.shape)}"


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def flatten(nested: Any) -> list[torch.Tensor]:
    return [tensor for item in nested for tensor in flatten(item)] if isinstance(nested, list) else [nested]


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
