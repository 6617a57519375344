"""Where a real GPU stands behind the pretend ones, whatever is asked of any of them is asked of it."""

from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._internals import names, patching
from ddp_notebook._pretend_gpus import answers
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.stand_ins import standing_for, wrap


def install(mode: Pretence) -> None:
    real = mode.devices.real

    def translated(device: Any) -> Any:
        return device if str(device) == "cpu" else real

    def get_state(original: Callable[..., Any], device: Any = None) -> Any:
        return original(real)

    def set_state(original: Callable[..., Any], new_state: Any, device: Any = None) -> Any:
        return original(new_state, real)

    def group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """C++ names the real GPU, and optimizers move tensors to the one that it names."""
        groups = original(*args, **kwargs).items()
        return {(found[0][0][0].device, dtype): found for (_, dtype), found in groups}

    wrap(names.GROUP_BY_DEVICE, group)
    answers.replace_private(names.DEVICE_INDEX, lambda *args, **kwargs: real.index)
    wrap((torch.cuda, "get_rng_state"), get_state)
    wrap((torch.cuda, "set_rng_state"), set_state)
    stream, generator = torch.Stream, torch.Generator

    def new_stream(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 or "stream_id" in kwargs:  # one that exists already
            return stream(*args, **kwargs)
        return stream(translated(args[0] if args else kwargs.pop("device", None)), **kwargs)

    patching.replace_in(
        (torch,),
        Generator=standing_for(generator, lambda device="cpu": generator(translated(device))),
        Stream=standing_for(stream, new_stream),
    )
