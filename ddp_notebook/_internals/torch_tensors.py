"""Which tensors can be read without running anyone's code."""

import torch

from ddp_notebook._internals import torch_sharding


def is_plain(tensor: object) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided  # type: ignore[attr-defined]


def is_readable(parameter: torch.Tensor) -> bool:
    return is_plain(torch_sharding.local(parameter))
