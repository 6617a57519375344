"""After the last step, leaves the user's training loops as `break` would, so that what follows them is measured too.

A job's highest peak is often its last act, gathering the weights to save them. Python lets a tracer move a frame to
another line, as pdb's `jump` does.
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
from ddp_notebook._protocol.sizing import STEPS
from ddp_notebook._sizing.trace import MemoryTrace, at
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import steps

_Loop = ast.For | ast.While


class LoopExit(Listener):
    name = "loop-exit"

    def __init__(self, trace: MemoryTrace, end_if_spent: Callable[[], None]) -> None:
        self._trace, self._end_if_spent = trace, end_if_spent

    @forward.entered.hear
    def _on_entry(self, module: nn.Module, inputs: object) -> None:
        """One more pass of training would show nothing new."""
        if steps.count >= STEPS and len(forward.running) == 1 and module.training and torch.is_grad_enabled():
            self._end_if_spent()

    @steps.counted.hear
    def _on_step(self) -> None:
        if steps.count != STEPS or sys.gettrace() is not None:
            return
        for frame in filter(frames.runs_users_code, frames.current_stack()):
            if loops := _loops_around(frame):
                frame.f_trace = functools.partial(self._on_line, loops, [frame.f_lineno])
                sys.settrace(lambda *_: None)

    def _on_line(self, loops: dict[_Loop, int], lines: list[int], frame: FrameType, event: str, _: object) -> Any:
        """A loop goes round again when its frame comes back to its first line."""
        if event == "line":
            line, before = frame.f_lineno, lines.pop()
            again = [loop for loop in loops if loop.lineno <= line <= loop.body[0].lineno and line < before]
            if again and before <= (again[-1].end_lineno or 0):
                with contextlib.suppress(ValueError):  # Python refuses some jumps
                    frame.f_lineno = loops[again[-1]]  # type: ignore[misc]
                    where = at((frame.f_code.co_filename, again[-1].lineno, frame.f_code.co_name))
                    self._trace.assume(f"The loop{where} was left after {STEPS} steps, to measure what follows it.")
                    self._trace.doubt = self._trace.doubt or f"its loop{where} was left early"
            lines.append(frame.f_lineno)
        return frame.f_trace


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
