"""Leaves the user's loops early: the training's after the last step, and an evaluation's once it repeats.

What follows the training is so measured too, and so is what it does only now and then or in a later stage, for which it
may take a few more steps. A job's highest peak is often there, as when it gathers the weights to save them.
"""

import ast
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._pretend_gpus.operations import tensors_in
from ddp_notebook._protocol.sizing import Forwarding
from ddp_notebook._sizing import steering
from ddp_notebook._sizing.kept_copies import KeptCopies
from ddp_notebook._sizing.linear import Binding
from ddp_notebook._sizing.periods import Periods
from ddp_notebook._sizing.stages import STEPS_OF_A_STAGE, StagePlan
from ddp_notebook._sizing.steering import Exits, Loop, Substitution
from ddp_notebook._sizing.trace import MemoryTrace, at
from ddp_notebook._taps.epoch_cut import epoch_cut
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import steps

_ENOUGH_REPEATS = 4
_MOST_LATER_LOOPS, _MOST_STEPS_TO_END_ROUNDS = 3, 16


class Allowance(Protocol):
    """Of optimizer steps."""

    limit: int | None
    before_refusing: Callable[[], object]
    has_other_doubts: Callable[[], bool]

    @property
    def is_spent(self) -> bool: ...

    def end_if_spent(self) -> None: ...

    def extend(self, more: int) -> bool: ...


class Schedule(NamedTuple):
    stages: StagePlan
    periods: Periods


@dataclass
class FollowedFrame:
    loops: dict[Loop, Exits]
    is_training: bool  # its loops have taken the last step
    line: int
    substitution: Substitution | None = None
    next_round: tuple[Loop, dict[Binding, int]] | None = None  # the counts that it is to begin with


class LoopExit(Listener):
    name = "loop-exit"

    def __init__(self, trace: MemoryTrace, allowance: Allowance, brings_forward: Forwarding) -> None:
        self._trace, self._allowance, self._kept_copies = trace, allowance, KeptCopies(trace)
        self._brings_forward = brings_forward
        self._last_pass: object = None
        self._repeats = 0  # of that pass, with nothing kept between them
        self._rounds: list[Loop] = []  # that loops without gradients have made since those were enough
        self._is_tracing = False
        self._schedule: Schedule | None = None  # from the last step, until the training's loop cannot be left
        self._stepped: weakref.WeakSet[object] = weakref.WeakSet()
        self._later_loops = self._steps_to_end_rounds = 0

    def install(self) -> None:
        self._allowance.before_refusing = self.guarded(self._on_further_step)
        self._allowance.has_other_doubts = lambda: bool(self._trace.doubt)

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
        if steps.count == steps.limit and (loops := self._follow_loops(is_training=True)) and not self._schedule:
            stages = StagePlan(stack := _users_frames(), moves_counters=self._brings_forward == "stages")
            self._schedule = Schedule(stages, Periods(loops, {each.f_code.co_filename for each in stack}, stages.reach))

    @steps.before.hear
    def _on_any_step(self, optimizer: object) -> None:
        if optimizer not in self._stepped and self._schedule and steps.count >= (steps.limit or 0) - 1:
            self._schedule.stages.repeat_the_end()  # so that its passes run beside its new state
        self._stepped.add(optimizer)

    def _on_further_step(self) -> None:
        """A round may take several steps. A loop that follows may train more weights, or with another optimizer."""
        if not self._schedule:
            return
        if any(map(_is_in_its_training, _users_frames())):
            if self._steps_to_end_rounds < _MOST_STEPS_TO_END_ROUNDS:
                self._steps_to_end_rounds += self._allowance.extend(1)
        elif self._later_loops < _MOST_LATER_LOOPS and self._allowance.extend(STEPS_OF_A_STAGE):
            self._schedule, self._later_loops, self._trace.steered = None, self._later_loops + 1, ""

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
            _begin_the_round(own, frame)
            self._bring_forward(own, frame)
        elif own.is_training:
            self._go_on_or_leave(own, frame, again[-1])
        elif self._repeats >= _ENOUGH_REPEATS and not torch.is_grad_enabled():
            if again[-1] in self._rounds:
                self._leave(own, frame, again[-1], "early, since its passes were alike and kept no tensor")
                self._last_pass = None
            self._rounds.append(again[-1])
        own.line = frame.f_lineno
        return frame.f_trace

    def _go_on_or_leave(self, own: FollowedFrame, frame: FrameType, loop: Loop) -> None:
        counts = self._begin_a_stage(frame, loop) if self._allowance.is_spent else {}
        if counts is not None:
            own.next_round = self._schedule and (loop, self._schedule.stages.next_count(frame, loop) | counts)
            return
        if self._schedule and self._schedule.stages.has_another_round(loop):
            self._kept_copies.count_in_the_steps(_at(frame, loop))
        if not self._leave(own, frame, loop, "after a few steps, to measure what follows it"):
            self._schedule = None
            return
        if self._schedule and loop is self._schedule.stages.outermost:
            self._trace.steered, self._trace.doubt = "out", f"its loop{_at(frame, loop)} was left early"
        if not own.substitution:  # the line that it has jumped to gives no event
            self._bring_forward(own, frame)

    def _begin_a_stage(self, frame: FrameType, loop: Loop) -> dict[Binding, int] | None:
        """The counts that it begins with, or None if the loop has no more to show."""
        if not (self._schedule and (stage := self._schedule.stages.take(loop)) and self._allowance.extend(stage.steps)):
            return None
        if stage.steps >= STEPS_OF_A_STAGE:
            self._schedule.periods.begin_again()
        if moved := " and ".join(
            sorted(f"{binding.name} was set to {count:,}" for binding, count in stage.counts.items())
        ):
            self._trace.assume(f"To measure a later stage, {moved} in the loop{_at(frame, loop)}.")
            self._trace.doubt = f"{moved} in its loop{_at(frame, loop)}, to reach a later stage"
            self._trace.steered = "stages"
        has_a_loader = any(each.pace and not each.is_over for each in epoch_cut.passes.values())
        if has_a_loader and isinstance(loop, ast.For):
            steering.restart(frame, loop)  # since its pass was cut to end here
        epoch_cut.cuts_training = False
        return stage.counts

    def _bring_forward(self, own: FollowedFrame, frame: FrameType) -> None:
        """What is periodic waits for the last stage to be under way, since it may rest on that or add to it."""
        if not self._schedule or self._schedule.stages.are_ahead or steps.count < (steps.limit or 0) - 1:
            return
        if self._brings_forward and (substitution := self._schedule.periods.make_due(frame)):
            own.substitution, where = substitution, at(frames.place(frame))
            self._trace.assume(f"What is due only now and then{where} was run early, to measure it.")
            if self._trace.steered in ("", "periods"):
                self._trace.steered, self._trace.doubt = "periods", f"what is due now and then{where} was run early"

    def _leave(self, own: FollowedFrame, frame: FrameType, loop: Loop, when: str) -> bool:
        if left := steering.leave(frame, loop, own.loops[loop]):
            own.substitution = left if isinstance(left, Substitution) else None
            self._trace.assume(f"The loop{_at(frame, loop)} was left {when}.")
            self._trace.doubt = self._trace.doubt or f"its loop{_at(frame, loop)} was left early"
        return bool(left)


def _begin_the_round(own: FollowedFrame, frame: FrameType) -> None:
    if own.next_round is None:
        return
    loop, counts = own.next_round
    if not loop.lineno <= frame.f_lineno < loop.body[0].lineno:  # it is past the head
        own.next_round = None
        for binding, count in counts.items() if _is_in(loop, frame) else ():
            with contextlib.suppress(Exception):  # the user's properties run
                binding.put(frame, count)


def _users_frames() -> list[FrameType]:
    return list(filter(frames.runs_users_code, frames.current_stack()))


def _followed(frame: FrameType) -> FollowedFrame | None:
    own = getattr(frame.f_trace, "args", [None])[0]
    return own if isinstance(own, FollowedFrame) else None


def _is_in_its_training(frame: FrameType) -> bool:
    own = _followed(frame)
    return own is not None and own.is_training and any(_is_in(loop, frame) for loop in own.loops)


def _is_in(loop: Loop, frame: FrameType) -> bool:
    return loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0)


def _at(frame: FrameType, loop: Loop) -> str:
    return at((frame.f_code.co_filename, loop.lineno, frame.f_code.co_name))


def _goes_round(loop: Loop, before: int, line: int) -> bool:
    """Its frame has come back to its head."""
    if loop.lineno == loop.end_lineno:
        return before == line == loop.lineno
    return loop.lineno <= line < loop.body[0].lineno <= before <= (loop.end_lineno or 0)
