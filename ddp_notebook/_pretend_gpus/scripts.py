"""TorchScript runs unseen by function modes, so its results would seem to be on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function

KINDS = (torch.jit.ScriptFunction, torch.ScriptMethod)


def visible(call: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a script's call an operation like any other."""

    @functools.wraps(call)
    def through_modes(*args: Any, **kwargs: Any) -> Any:
        if torch.overrides.has_torch_function(args):
            return handle_torch_function(through_modes, (), *args, **kwargs)
        return call(*args, **kwargs)

    return through_modes
