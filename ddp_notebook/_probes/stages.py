"""Reports the stages of a job that a smoke test has lived through."""

import ast
import inspect
import sys
import weakref
from collections.abc import Callable

import torch

from ddp_notebook._code import frames, syntax
from ddp_notebook._diagnose.state.life import Cycled, Lived
from ddp_notebook._protocol import outbox
from ddp_notebook._results.trial import Stage
from ddp_notebook._taps import callers, calls
from ddp_notebook._taps.batches import Iteration
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.cuts import cuts
from ddp_notebook._taps.epoch_cut import epoch_cut
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps


class Stages(Listener):
    name = "stage"

    def __init__(self) -> None:
        self._lived: set[Stage] = set()
        self._trained: set[int] = set()  # the ids of parameters
        self._is_evaluating = False
        self._ended_at: int | None = None  # the rank's collectives, when an epoch last ended
        self._newest: Callable[[], Iteration | None] = lambda: None  # of the passes since then that may train

    def _live(self, stage: Stage) -> None:
        if stage not in self._lived and steps.count and steps.limit:
            self._lived.add(stage)
            outbox.post(Lived(stage))

    @steps.counted.hear
    def _on_step(self) -> None:
        self._live("steps")

    @steps.nearing.hear
    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not steps.count:
            self._trained |= {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if (newest := self._newest()) and (own := epoch_cut.passes.get(newest)) and not own.is_over:
            self._live("next-epoch")
        self._finish_evaluating()

    @epoch_cut.ended.hear
    def _on_epoch_end(self) -> None:
        self._ended_at = collectives.entered
        if any(own.is_training and iteration.has_real_end for iteration, own in epoch_cut.passes.items()):
            self._live("last-batch")
        self._live("epoch-end")

    @cuts.asking.hear
    def _on_asking(self, iteration: Iteration) -> None:
        if not iteration.given and self._ended_at is not None and torch.is_grad_enabled():
            self._newest = weakref.ref(iteration)
            if self._ended_at == collectives.entered and "next-epoch" not in self._lived and _is_cycling():
                outbox.post(Cycled())

    @cuts.ran_out.hear
    def _on_running_out(self, iteration: Iteration) -> None:
        own = epoch_cut.passes.get(iteration)
        self._is_evaluating |= bool(own and own.steps_before and not own.has_spanned_training)

    @forward.left.hear
    def _on_output(self, module: torch.nn.Module, output: object) -> None:
        """For an evaluation with no loader. A teacher, too, runs without gradients, but is not what is trained."""
        if steps.count and len(forward.running) == 1 and not (self._is_evaluating or torch.is_grad_enabled()):
            is_in_eval = not getattr(module, "module", module).training
            self._is_evaluating = is_in_eval and any(id(each) in self._trained for each in module.parameters())

    @calls.saved.hear
    def _on_save(self, *_: object) -> None:
        if callers.innermost().f_globals.get("__name__") != "torch.storage":  # which is how any tensor is pickled
            self._finish_evaluating()
            self._live("save")

    @run.ended.hear
    def _on_end(self, failed: bool) -> None:
        if not failed:
            self._finish_evaluating()

    def _finish_evaluating(self) -> None:
        if self._is_evaluating:
            self._live("evaluation")


def _is_cycling() -> bool:
    """Whether the loader is started again by a generator, a `while` or a handler, and not by a loop over epochs."""
    frame = next(filter(frames.runs_users_code, frames.callers()), None)
    if frame is None:
        return False
    holders = syntax.around(frame.f_code.co_filename, frame.f_lineno)
    is_resumed = bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or isinstance(sys.exc_info()[1], StopIteration)
    return is_resumed or any(isinstance(node, ast.While) for node in holders)
