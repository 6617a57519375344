"""What several assertions use."""

import collections
import functools
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

Check = Callable[[], None]


def on_ranks(value: Any) -> list[Any]:
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def is_same_on_ranks(value: Any) -> bool:
    return len({repr(each) for each in on_ranks(value)}) == 1


def before(owner: Any, name: str, note: Callable[..., object]) -> None:
    """From now on, `note` first gets the arguments of each call of that function."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def noting(*args: Any, **kwargs: Any) -> Any:
        note(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, noting)


def parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def whole(tensor: Any) -> Any:
    """A sharded tensor is put together."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def tensors_in(value: Any) -> list[Any]:
    if torch.is_tensor(value):
        return [value]
    parts = value.values() if hasattr(value, "keys") else value if isinstance(value, (list, tuple)) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def shorten_epochs(batches: int) -> None:
    """From now on a loader gives only so many batches: its first ones, and its last."""
    sampler: Any = torch.utils.data.BatchSampler
    whole_epoch, whole_length = sampler.__iter__, sampler.__len__

    def short_epoch(self: Any) -> Any:
        indices = whole_epoch(self)
        yield from itertools.islice(indices, batches - 1)
        yield from collections.deque(indices, maxlen=1) if hasattr(self.sampler, "__len__") else indices

    sampler.__iter__, sampler.__len__ = short_epoch, lambda self: min(whole_length(self), batches)


def stop_after(steps: int, check: Check = lambda: None) -> None:
    """Ends this rank when its first optimizer has taken so many steps."""
    stepped: list[Any] = []

    def count(optimizer: Any, *_: Any) -> None:
        stepped.append(optimizer)
        if stepped.count(stepped[0]) == steps:
            check()
            torch.distributed.barrier()
            sys.stdout.flush()
            os._exit(0)

    register_optimizer_step_post_hook(count)
