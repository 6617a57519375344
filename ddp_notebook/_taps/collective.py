"""One call of a c10d operator, as listeners hear of it."""

import itertools
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from ddp_notebook._code import frames
from ddp_notebook._internals import torch_distributed
from ddp_notebook._protocol.events import Origin
from ddp_notebook._taps import callers, signatures


@dataclass(slots=True)
class CollectiveCall:
    """It holds frames and tensors, so it must not be kept."""

    operator: str
    primitive: str  # its name in torch.distributed
    arguments: dict[str, Any]
    members: tuple[int, ...]  # by their rank in the group
    caller: FrameType  # the innermost frame that is not ours
    origin: Origin = "user"
    subject: str = ""
    parameters: int = 0  # as in `Terms`
    is_routine: bool = False  # a wrapper makes it in every step, so who called needs no reading
    is_internal: bool = False  # a wrapper makes it, and its origin does not say so
    _stack: list[FrameType] | None = None

    @property
    def stack(self) -> list[FrameType]:
        """Not a `cached_property`, whose own frame would be taken for the caller's."""
        self._stack = self._stack or callers.current()
        return self._stack

    @property
    def library_frames(self) -> list[FrameType]:
        """Those below the user's innermost."""
        return list(itertools.takewhile(lambda frame: not frames.runs_users_code(frame), self.stack))

    @property
    def name(self) -> str:
        return callers.public_name(self.stack) or self.primitive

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

    def is_made_in(self, part: str) -> bool:
        """Whether a library's file with this in its path makes the call."""
        return any(part in frame.f_code.co_filename for frame in self.library_frames)

    def may_feed_the_loss(self) -> bool:
        """For a call between a forward pass and its backward pass. Metrics and BatchNorm's statistics do not."""
        if self.subject or "object" in self.name or self.primitive == "broadcast" or torch_distributed.in_backward():
            return False
        if self.is_made_in("batchnorm.py") or sum(tensor.numel() for tensor in self.given) < 2:
            return False
        is_in_forward = any(frame.f_code.co_name == "forward" for frame in self.stack)
        return (
            is_in_forward or self.primitive not in ("all_reduce", "reduce") or any(t.requires_grad for t in self.given)
        )

    def _first(self, *names: str) -> Any:
        return next((self.arguments[name] for name in names if name in self.arguments), [])
