"""Whether a collective goes to NCCL, and what that means for the rank that makes it."""

from typing import Any, Literal, NamedTuple

import torch

from ddp_notebook import _pretend_gpus
from ddp_notebook._internals import torch_cuda
from ddp_notebook._pretend_gpus import marks
from ddp_notebook._pretend_gpus.operations import tensors_in
from ddp_notebook._taps import signatures

# The others may complete on one rank before a peer has begun them.
_NEED_EVERY_MEMBER = ("recv", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")


class Route(NamedTuple):
    device: Literal["", "cpu", "cuda"] = ""  # empty where it does not matter, or is not known
    is_queued: bool = False  # on the default stream; what is on another waits for nothing that we know of
    holds_the_gpu: bool = False  # once it is waited for, and until every member has begun it


_PLAIN = Route()


def of(operator: str, group: Any, arguments: dict[str, Any]) -> Route:
    if not torch_cuda.uses_nccl(group):
        return _PLAIN
    tensor = next(iter(tensors_in(list(arguments.values()))), None)
    if tensor is None or "barrier" in operator:
        return _PLAIN
    if _pretend_gpus.current:
        mark = marks.of(tensor)
        return _PLAIN if mark is None else Route("cpu" if mark.gpu is None else "cuda")
    if not tensor.is_cuda:
        return Route("cpu")
    is_queued = on_default_stream()
    return Route("cuda", is_queued, is_queued and signatures.OPERATORS[operator][0] in _NEED_EVERY_MEMBER)


def on_default_stream() -> bool:
    return torch_cuda.raw_stream(torch.cuda.current_device()) == 0
