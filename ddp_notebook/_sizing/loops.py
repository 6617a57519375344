"""Leaves the user's loops early: the training's after the last step, and an evaluation's once it repeats.

What follows the training is so measured too, and so is what it does only now and then. A job's highest peak is often
there, as when it gathers the weights to save them.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._pretend_gpus.operations import tensors_in
from ddp_notebook._sizing import steering
from ddp_notebook._sizing.periods import Periods
from ddp_notebook._sizing.steering import Loop, Substitution
from ddp_notebook._sizing.trace import MemoryTrace, at
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import steps

_ENOUGH_REPEATS = 4


@dataclass
class FollowedFrame:
    loops: dict[Loop, int | None]
    is_training: bool  # its loops have taken the last step
    line: int
    substitution: Substitution | None = None


class LoopExit(Listener):
    name = "loop-exit"

    def __init__(self, trace: MemoryTrace, end_if_spent: Callable[[], None]) -> None:
        self._trace, self._end_if_spent = trace, end_if_spent
        self._last_pass: object = None
        self._repeats = 0  # of that pass, with nothing kept between them
        self._rounds: list[Loop] = []  # that loops without gradients have made since those were enough
        self._is_tracing = False
        self._periods: Periods | None = None  # from the last step, until the training's loop goes round all the same

    @forward.entered.hear
    def _on_entry(self, module: nn.Module, inputs: object) -> None:
        if len(forward.running) > 1:
            return
        if not self._periods and module.training and torch.is_grad_enabled():
            self._end_if_spent()  # one more pass of training would show nothing new
        this = id(module), [each.shape for each in tensors_in(inputs)], self._trace.count_alive(), steps.count
        self._repeats = self._repeats + 1 if this == self._last_pass and not torch.is_grad_enabled() else 0
        self._last_pass = this
        if self._repeats == _ENOUGH_REPEATS:
            self._follow_loops()
        elif not self._repeats:
            self._rounds.clear()
            if self._is_tracing and steps.count < (steps.limit or 0):
                self._is_tracing = False
                sys.settrace(None)

    @steps.counted.hear
    def _on_step(self) -> None:
        if steps.count == steps.limit and (loops := self._follow_loops(is_training=True)):
            users = filter(frames.runs_users_code, frames.current_stack())
            self._periods = Periods(loops, {frame.f_code.co_filename for frame in users})

    def _follow_loops(self, *, is_training: bool = False) -> list[Loop]:
        if sys.gettrace() is not None and not self._is_tracing:  # a debugger's
            return []
        found: list[Loop] = []
        for frame in filter(frames.runs_users_code, frames.current_stack()):
            before = getattr(frame.f_trace, "args", [None])[0]
            if not (isinstance(before, FollowedFrame) and before.is_training):
                found += (loops := steering.loops_around(frame))
                frame.f_trace = functools.partial(self._on_line, FollowedFrame(loops, is_training, frame.f_lineno))
        self._is_tracing = True
        sys.settrace(self._on_call)
        return found

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if self._periods and not forward.running and frames.runs_users_code(frame):
            return frame.f_trace or functools.partial(self._on_line, FollowedFrame({}, False, frame.f_lineno))
        return None

    def _on_line(self, own: FollowedFrame, frame: FrameType, event: str, _: object) -> Any:
        line, before = frame.f_lineno, own.line
        if own.substitution and (event != "line" or line not in own.substitution.lines):
            own.substitution.undo()
            own.substitution = None
        if event != "line" or own.substitution:
            return frame.f_trace
        again = [loop for loop in own.loops if _goes_round(loop, before, line)]
        if not again:
            self._bring_forward(own, frame)
        elif own.is_training:
            if not self._leave(own, frame, again[-1], f"after {steps.limit} steps, to measure what follows it"):
                self._periods = None
            elif not own.substitution:  # the line that it has jumped to gives no event
                self._bring_forward(own, frame)
        elif self._repeats >= _ENOUGH_REPEATS and not torch.is_grad_enabled():
            if again[-1] in self._rounds:
                self._leave(own, frame, again[-1], "early, since its passes were alike and kept no tensor")
                self._last_pass = None
            self._rounds.append(again[-1])
        own.line = frame.f_lineno
        return frame.f_trace

    def _bring_forward(self, own: FollowedFrame, frame: FrameType) -> None:
        if self._periods and (substitution := self._periods.make_due(frame)):
            own.substitution, where = substitution, at(frames.place(frame))
            self._trace.assume(f"What is due only now and then{where} was run after the last step, to measure it.")
            self._trace.doubt = self._trace.doubt or f"what is due now and then{where} was run early"

    def _leave(self, own: FollowedFrame, frame: FrameType, loop: Loop, when: str) -> bool:
        if left := steering.leave(frame, loop, own.loops[loop]):
            own.substitution = left if isinstance(left, Substitution) else None
            where = at((frame.f_code.co_filename, loop.lineno, frame.f_code.co_name))
            self._trace.assume(f"The loop{where} was left {when}.")
            self._trace.doubt = self._trace.doubt or f"its loop{where} was left early"
        return bool(left)


def _goes_round(loop: Loop, before: int, line: int) -> bool:
    """Its frame has come back to its head."""
    if loop.lineno == loop.end_lineno:
        return before == line == loop.lineno
    return loop.lineno <= line < loop.body[0].lineno <= before <= (loop.end_lineno or 0)
