"""A collective that the user's code or a library makes, as other probes hear of it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from ddp_notebook._code import frames
from ddp_notebook._internals import torch_distributed
from ddp_notebook._probes import signatures


@dataclass(frozen=True)
class Exchange:
    """It holds frames and tensors, so it must not be kept."""

    operator: str
    arguments: dict[str, Any]
    name: str
    members: tuple[int, ...]
    stack: Sequence[FrameType]
    subject: str

    @property
    def primitive(self) -> str:
        return signatures.OPERATORS[self.operator][0]

    @property
    def given(self) -> list[torch.Tensor]:
        return signatures.flatten(self._first("input_tensors", "input_tensor", "inputs", "input", "tensors"))

    @property
    def received(self) -> list[torch.Tensor]:
        return signatures.flatten(self._first("output_tensors", "output_tensor", "outputs", "output", "tensors"))

    @property
    def has_a_gradient_of_its_own(self) -> bool:
        """It is made inside an autograd Function."""
        return any(frame.f_code.co_filename.endswith("autograd/function.py") for frame in self.stack)

    def may_feed_the_loss(self) -> bool:
        """For a call between a forward pass and its backward pass. Metrics and BatchNorm's statistics do not."""
        if self.subject or "object" in self.name or self.primitive == "broadcast" or torch_distributed.in_backward():
            return False
        inner = itertools.takewhile(lambda frame: not frames.runs_users_code(frame), self.stack)
        if any(frame.f_code.co_filename.endswith("batchnorm.py") for frame in inner):
            return False
        if sum(tensor.numel() for tensor in self.given) < 2:
            return False
        is_in_forward = any(frame.f_code.co_name == "forward" for frame in self.stack)
        return (
            is_in_forward or self.primitive not in ("all_reduce", "reduce") or any(t.requires_grad for t in self.given)
        )

    def _first(self, *names: str) -> Any:
        return next((self.arguments[name] for name in names if name in self.arguments), [])
