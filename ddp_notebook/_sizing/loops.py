"""Leaves the user's loops as `break` would: the training's after the last step, and an evaluation's once it repeats.

What follows the training is so measured too. A job's highest peak is often its last act, gathering the weights to save
them. Python lets a tracer move a frame to another line, as pdb's `jump` does.
"""

import ast
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from ddp_notebook._code import frames, syntax
from ddp_notebook._pretend_gpus.operations import tensors_in
from ddp_notebook._protocol.sizing import STEPS
from ddp_notebook._sizing.trace import MemoryTrace, at
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import steps

_Loop = ast.For | ast.While
_ENOUGH_REPEATS = 4


class LoopExit(Listener):
    name = "loop-exit"

    def __init__(self, trace: MemoryTrace, end_if_spent: Callable[[], None]) -> None:
        self._trace, self._end_if_spent = trace, end_if_spent
        self._last_pass: object = None
        self._repeats = 0  # of that pass, with nothing kept between them
        self._rounds: list[_Loop] = []  # that loops without gradients have made since those were enough
        self._is_tracing = False

    @forward.entered.hear
    def _on_entry(self, module: nn.Module, inputs: tuple[tuple[object, ...], dict[str, object]]) -> None:
        if len(forward.running) > 1:
            return
        if steps.count >= STEPS and module.training and torch.is_grad_enabled():
            self._end_if_spent()  # one more pass of training would show nothing new
        this = id(module), [each.shape for each in tensors_in(inputs)], self._trace.count_alive(), steps.count
        self._repeats = self._repeats + 1 if this == self._last_pass and not torch.is_grad_enabled() else 0
        self._last_pass = this
        if self._repeats == _ENOUGH_REPEATS:
            self._follow_loops()
        elif not self._repeats:
            self._rounds.clear()
            if self._is_tracing and steps.count < STEPS:
                self._is_tracing = False
                sys.settrace(None)

    @steps.counted.hear
    def _on_step(self) -> None:
        if steps.count == STEPS:
            self._follow_loops(are_done=True)

    def _follow_loops(self, *, are_done: bool = False) -> None:
        if sys.gettrace() is not None and not self._is_tracing:  # a debugger's
            return
        for frame in filter(frames.runs_users_code, frames.current_stack()):
            if (loops := _loops_around(frame)) and (are_done or steps.count < STEPS or frame.f_trace is None):
                frame.f_trace = functools.partial(self._on_line, loops, are_done, [frame.f_lineno])
                self._is_tracing = True
                sys.settrace(lambda *_: None)

    def _on_line(
        self, loops: dict[_Loop, int], are_done: bool, lines: list[int], frame: FrameType, event: str, _: object
    ) -> Any:
        """A loop goes round again when its frame comes back to its first line."""
        if event == "line":
            line, before = frame.f_lineno, lines.pop()
            again = [loop for loop in loops if loop.lineno <= line <= loop.body[0].lineno and line < before]
            if again and before <= (again[-1].end_lineno or 0):
                if are_done:
                    self._leave(frame, again[-1], loops, f"after {STEPS} steps, to measure what follows it")
                elif self._repeats >= _ENOUGH_REPEATS and not torch.is_grad_enabled():
                    if again[-1] in self._rounds:
                        self._leave(frame, again[-1], loops, "early, since its passes were alike and kept no tensor")
                        self._last_pass = None
                    self._rounds.append(again[-1])
            lines.append(frame.f_lineno)
        return frame.f_trace

    def _leave(self, frame: FrameType, loop: _Loop, following: dict[_Loop, int], when: str) -> None:
        with contextlib.suppress(ValueError):  # Python refuses some jumps
            frame.f_lineno = following[loop]  # type: ignore[misc]
            where = at((frame.f_code.co_filename, loop.lineno, frame.f_code.co_name))
            self._trace.assume(f"The loop{where} was left {when}.")
            self._trace.doubt = self._trace.doubt or f"its loop{where} was left early"


def _loops_around(frame: FrameType) -> dict[_Loop, int]:
    """Outermost first, each with the line that would run after it. One that never ends has none."""
    found: dict[_Loop, int] = {}
    file, following = frame.f_code.co_filename, None
    for outer, node in itertools.pairwise([syntax.parse(file), *syntax.around(file, frame.f_lineno)]):
        if not isinstance(outer, ast.If | _Loop):  # no jump may leave a function, or skip a block's cleanup
            following = None
        following = _next_line(outer, node) or following
        if isinstance(node, _Loop) and following and not _is_endless(node):
            found[node] = following
    return found


def _next_line(outer: ast.AST, node: ast.AST) -> int | None:
    blocks = (block for _, block in ast.iter_fields(outer) if isinstance(block, list) and node in block)
    return next((after.lineno for block in blocks for after in block[block.index(node) + 1 :]), None)


def _is_endless(loop: _Loop) -> bool:
    is_constant = isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant)
    return is_constant and not any(isinstance(node, ast.Break) for node in ast.walk(loop))
