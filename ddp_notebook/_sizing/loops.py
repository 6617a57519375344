"""Leaves the user's loops early: the training's after the last step, and an evaluation's once it repeats.

What follows the training is so measured too, and so is what it does only now and then or in a later stage, for which it
may take a few more steps. A job's highest peak is often there, as when it gathers the weights to save them.
"""

import ast
import functools
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._pretend_gpus.operations import tensors_in
from ddp_notebook._sizing import steering
from ddp_notebook._sizing.leftovers import Leftovers
from ddp_notebook._sizing.schedule import STEPS_OF_A_STAGE, Schedule
from ddp_notebook._sizing.steering import Loop, Substitution
from ddp_notebook._sizing.trace import MemoryTrace, at
from ddp_notebook._taps.epoch_cut import epoch_cut
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import steps

_ENOUGH_REPEATS = 4
_MOST_LATER_LOOPS = 3


class Allowance(Protocol):
    """Of optimizer steps."""

    limit: int | None

    @property
    def is_spent(self) -> bool: ...

    def end_if_spent(self) -> None: ...

    def extend(self, more: int) -> bool: ...


@dataclass
class FollowedFrame:
    loops: dict[Loop, int | None]
    is_training: bool  # its loops have taken the last step
    line: int
    substitution: Substitution | None = None


class LoopExit(Listener):
    name = "loop-exit"

    def __init__(self, trace: MemoryTrace, allowance: Allowance) -> None:
        self._trace, self._allowance, self._leftovers = trace, allowance, Leftovers(trace)
        self._last_pass: object = None
        self._repeats = 0  # of that pass, with nothing kept between them
        self._rounds: list[Loop] = []  # that loops without gradients have made since those were enough
        self._is_tracing = False
        self._schedule: Schedule | None = None  # from the last step, until the training's loop cannot be left
        self._later_loops = 0

    @forward.entered.hear
    def _on_entry(self, module: nn.Module, inputs: object) -> None:
        if len(forward.running) > 1:
            return
        if not self._schedule and module.training and torch.is_grad_enabled():
            self._allowance.end_if_spent()  # one more pass of training would show nothing new
        this = id(module), [each.shape for each in tensors_in(inputs)], self._trace.count_alive(), steps.count
        self._repeats = self._repeats + 1 if this == self._last_pass and not torch.is_grad_enabled() else 0
        self._last_pass = this
        if self._repeats == _ENOUGH_REPEATS:
            self._follow_loops()
        elif not self._repeats:
            self._rounds.clear()
            if self._is_tracing and not self._schedule and not self._allowance.is_spent:
                self._is_tracing = False
                sys.settrace(None)

    @steps.counted.hear
    def _on_step(self) -> None:
        if steps.count == steps.limit and self._follow_loops(is_training=True):
            self._schedule = self._schedule or Schedule(_users_frames())

    @steps.nearing.hear
    def _on_later_training(self, optimizer: object) -> None:
        """A loop that follows the first may train more weights, or with another optimizer."""
        if not (self._schedule and self._allowance.is_spent) or any(map(_is_in_its_training, _users_frames())):
            return
        if self._later_loops < _MOST_LATER_LOOPS and self._allowance.extend(STEPS_OF_A_STAGE):
            self._schedule, self._later_loops = None, self._later_loops + 1

    def _follow_loops(self, *, is_training: bool = False) -> list[Loop]:
        if sys.gettrace() is not None and not self._is_tracing:  # a debugger's
            return []
        found: list[Loop] = []
        for frame in _users_frames():
            own = _followed(frame) or FollowedFrame({}, is_training, frame.f_lineno)
            if is_training or not _is_in_its_training(frame):
                own.loops, own.is_training, own.line = steering.loops_around(frame), is_training, frame.f_lineno
                frame.f_trace = functools.partial(self._on_line, own)
                found += own.loops
        self._is_tracing = True
        sys.settrace(self._on_call)
        return found

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if self._schedule and not forward.running and frames.runs_users_code(frame):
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
            if self._allowance.is_spent and not self._goes_on(frame, again[-1]):
                self._leave_training(own, frame, again[-1])
        elif self._repeats >= _ENOUGH_REPEATS and not torch.is_grad_enabled():
            if again[-1] in self._rounds:
                self._leave(own, frame, again[-1], "early, since its passes were alike and kept no tensor")
                self._last_pass = None
            self._rounds.append(again[-1])
        own.line = frame.f_lineno
        return frame.f_trace

    def _goes_on(self, frame: FrameType, loop: Loop) -> bool:
        """For what only a further round can show."""
        if not (self._schedule and self._schedule.has_another_round(loop)):
            return False
        if not ((more := self._schedule.steps_for_the_rest(frame, loop)) and self._allowance.extend(more)):
            self._leftovers.count_in_the_steps()
            return False
        is_cut = any(each.rest != "all" and not own.is_over for each, own in epoch_cut.passes.items() if own.pace)
        if is_cut and isinstance(loop, ast.For) and not self._schedule.has_a_range(loop):
            steering.restart(frame, loop)  # its loader has no batch left
        return True

    def _leave_training(self, own: FollowedFrame, frame: FrameType, loop: Loop) -> None:
        if not self._leave(own, frame, loop, "after a few steps, to measure what follows it"):
            self._schedule = None
        elif not own.substitution:  # the line that it has jumped to gives no event
            self._bring_forward(own, frame)

    def _bring_forward(self, own: FollowedFrame, frame: FrameType) -> None:
        if self._schedule and (due := self._schedule.make_due(frame)):
            what = "later stage" if due.is_a_stage else "code that is due only now and then"
            own.substitution, where = due.substitution, at(frames.place(frame))
            self._trace.assume(f"The {what}{where} was run early, to measure it.")
            self._trace.doubt = self._trace.doubt or f"the {what}{where} was run early"

    def _leave(self, own: FollowedFrame, frame: FrameType, loop: Loop, when: str) -> bool:
        if left := steering.leave(frame, loop, own.loops[loop]):
            own.substitution = left if isinstance(left, Substitution) else None
            where = at((frame.f_code.co_filename, loop.lineno, frame.f_code.co_name))
            self._trace.assume(f"The loop{where} was left {when}.")
            self._trace.doubt = self._trace.doubt or f"its loop{where} was left early"
        return bool(left)


def _users_frames() -> list[FrameType]:
    return list(filter(frames.runs_users_code, frames.current_stack()))


def _followed(frame: FrameType) -> FollowedFrame | None:
    own = getattr(frame.f_trace, "args", [None])[0]
    return own if isinstance(own, FollowedFrame) else None


def _is_in_its_training(frame: FrameType) -> bool:
    loops = own.loops if (own := _followed(frame)) and own.is_training else ()
    return any(loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0) for loop in loops)


def _goes_round(loop: Loop, before: int, line: int) -> bool:
    """Its frame has come back to its head."""
    if loop.lineno == loop.end_lineno:
        return before == line == loop.lineno
    return loop.lineno <= line < loop.body[0].lineno <= before <= (loop.end_lineno or 0)
