"""Tells from an error on the CPU that the code cannot do without GPUs, by where it was raised and on what."""

import itertools
import traceback
import warnings
from collections.abc import Callable
from types import CodeType, FrameType

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._pretend_gpus import gaps
from ddp_notebook._pretend_gpus.operations import LEGACY_TYPES

_HELPERS = 3  # functions between a library's decision and its question
# C++ refuses these without a word to Python, so an error is held against those that they raise.
_SAMPLES: tuple[Callable[[], object], ...] = (
    lambda: torch.empty(1).to(0),
    lambda: torch.empty(1).pin_memory(),
    lambda: torch.empty(1, pin_memory=True),
    lambda: torch.Generator("cuda"),
    lambda: torch.Stream("cuda"),
    *(getattr(torch.cuda, f"{name}Tensor") for name in LEGACY_TYPES),
)


class Questions:
    """Who has asked whether there are GPUs."""

    def __init__(self) -> None:
        self._lines: set[tuple[CodeType, int]] = set()
        self._libraries: set[CodeType] = set()

    def hear(self) -> None:
        callers = frames.callers()
        if gaps.is_in(gaps.module_of(asking := next(callers)), ("torch",)):  # it asks in every step, and never insists
            return
        for frame in (asking, *itertools.islice(callers, _HELPERS)):
            if frames.runs_users_code(frame):
                self._lines.add((frame.f_code, frame.f_lineno))
                return
            self._libraries.add(frame.f_code)

    def led_to(self, frame: FrameType, line: int) -> bool:
        """A library's function may refuse anywhere after it has asked. The user's may go on, and fail otherwise."""
        return frame.f_code in self._libraries or (frame.f_code, line) in self._lines


def is_for_gpus(error: BaseException, questions: Questions) -> bool:
    return any(_is_for_gpus(each, questions) for each in gaps.with_causes(error) if each.__traceback__)


def _is_for_gpus(error: BaseException, questions: Questions) -> bool:
    stack = list(traceback.walk_tb(error.__traceback__))
    frame, line = stack[-1]
    if gaps.is_in_torchs_cuda(error, frame) or any(_works_only_on_gpus(frame) for frame, _ in stack[-3:]):
        return True
    if questions.led_to(frame, line) or gaps.is_from_cuda_software(error):
        return True
    return not gaps.is_raised_by_python(error) and any(_raises(sample, error) for sample in _SAMPLES)


def _works_only_on_gpus(frame: FrameType) -> bool:
    """These parts of torch look at the hardware without a question that could be heard."""
    module, known = gaps.module_of(frame), frame.f_locals
    if module == "torch.serialization":
        return str(known.get("location")).startswith("cuda")
    if module == "torch.distributed.fsdp._init_utils":
        return "determined_device" in known and getattr(known["determined_device"], "type", "cpu") == "cpu"
    if module == nn.parallel.DistributedDataParallel.__module__:
        return bool(known.get("device_ids")) or isinstance(known.get("layer"), nn.SyncBatchNorm)
    if module == "torch.distributed.distributed_c10d":
        return known.get("backend_str") == "nccl"
    return isinstance(known.get("self"), nn.SyncBatchNorm) and module == nn.SyncBatchNorm.__module__


def _raises(sample: Callable[[], object], error: BaseException) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the sample is ours, and its warnings would end up in the user's log
            sample()
    except Exception as refusal:
        return type(refusal) is type(error) and refusal.args == error.args
    return False
