"""Reads from the stack on whose behalf an operator runs."""

import functools
import sys
from types import FrameType
from typing import NamedTuple

from ddp_notebook._code import frames
from ddp_notebook._pretend_gpus import attention, fused, gaps

# What these allocate for themselves is no activation.
_WRAPPERS = ("torch.distributed.fsdp", "torch.nn.parallel", "torch.nn.utils", "torch.optim", "deepspeed.runtime")
READERS = ("torch._tensor", "torch._tensor_str", "torch.distributed.distributed_c10d")  # they act for their caller
_KERNELS = (attention.__name__, fused.__name__)


class Caller(NamedTuple):
    place: frames.Place | None  # the user's innermost line
    module: str  # of the innermost frame that is not ours
    chose_a_gpu: bool  # for a tensor that is made from nothing

    @property
    def is_wrapper(self) -> bool:
        return _is_wrapper(self.module)


def caller() -> Caller:
    """torch's own C++ makes its tensors beside those that it was given. Others' legacy constructors mean the CPU."""
    frame: FrameType | None = sys._getframe(1)
    module, chose_a_gpu = "", None
    while frame is not None:
        code = frame.f_code  # each look at it calls the audit hooks
        file = code.co_filename
        if not module and code is gaps.run_operation.__code__ and chose_a_gpu is None:
            chose_a_gpu = frame.f_locals["gpu"] is not None
        elif not module and not _is_between(file):
            module = gaps.module_of(frame)
        if frames.is_users(file):
            break
        frame = frame.f_back
    is_torchs = module.startswith("torch.")
    return Caller(frame and frames.place(frame), module, is_torchs if chose_a_gpu is None else chose_a_gpu)


def reader() -> frames.Place | None:
    """The line that asks for a tensor's value, a library's too. None in a kernel's stand-in: that would not ask."""
    for frame in frames.outward(sys._getframe(1)):
        if (module := gaps.module_of(frame)) in _KERNELS:
            return None
        if not _is_between(frame.f_code.co_filename) and module not in READERS:
            return frames.place(frame)
    return None


@functools.cache
def _is_between(file: str) -> bool:
    return frames.is_plumbing(file) or file.endswith(("/torch/_compile.py", "/torch/_ops.py", "/torch/overrides.py"))


@functools.cache
def _is_wrapper(module: str) -> bool:
    return gaps.is_in(module, _WRAPPERS)
