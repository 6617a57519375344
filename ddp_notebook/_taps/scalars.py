"""The numbers that the user's code takes out of tensors, for as long as someone asks."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._code import frames
from ddp_notebook._internals import patching, torch_compiler

_WAYS = ("item", "__float__", "__int__")


def hearing(on_number: Callable[[object, float], object]) -> patching.Patch:
    """Until the result is closed. Each number comes with something that stands for the instruction that took it."""

    @torch_compiler.skip
    def tell(original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        number = original(tensor)
        if not torch.compiler.is_compiling() and isinstance(number, (int, float)):
            caller = sys._getframe(2)
            if frames.runs_users_code(caller):
                on_number((caller.f_code, caller.f_lasti), number)
        return number

    patches = patching.Patch()
    for way in _WAYS:
        patches.enter_context(patching.wrap((torch.Tensor, way), tell, finish=torch_compiler.skip))
    return patches
