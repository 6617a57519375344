"""In a smoke test, decides where each pass over a loader ends: the training's at the last step, and others at once.

It goes by counts of batches, backward passes and steps, which are alike on all ranks, and so adds no collective.
"""

import ast
import collections
import functools
import inspect
import os
import sys
import threading
import weakref
from dataclasses import dataclass, field

import torch

from ddp_notebook._code import frames, syntax
from ddp_notebook._diagnose.faults.uneven import PassLength
from ddp_notebook._diagnose.state.life import PassBegan, PassCut
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import calls, samplers
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.batches import Iteration
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.cuts import cuts
from ddp_notebook._taps.listeners import Listener, Signal, Tap
from ddp_notebook._taps.steps import steps

_BRIEF = 2  # batches of an evaluation, as in Lightning's own sanity check
_MOST_AHEAD = 2  # batches that a loop is believed to read ahead. With more in hand, it has skipped some.
_MOST_REPORTS = 8  # for each line that iterates


@dataclass
class LoopPass:
    """A pass, from when the loop first asks it for a batch."""

    site: int
    backward_passes: int  # of the rank, before it
    steps_before: int
    length: int | None = None
    asked: int = 0
    stepped_at: int = 0  # what `asked` was at the last step
    pace: int = 0  # batches for that step
    wanted: int | None = None  # in all, for the smoke test's steps
    collectives_at: int = 0  # of the rank, when the loop last asked
    has_collectives: bool = False  # for each batch
    is_training: bool = False
    is_over: bool = False

    @property
    def has_spanned_training(self) -> bool:
        return backward.total > self.backward_passes or steps.count > self.steps_before


@dataclass
class CutAmounts:
    """What the cut passes gave, on this rank and on all, and what they would have given."""

    batches: set[int] = field(default_factory=set)
    samples: set[int] = field(default_factory=set)
    has_cut_another: bool = False  # pass than the training's, and that has ended


class EpochCut(Tap):
    name = "epoch-cut"

    def __init__(self) -> None:
        self.ended: Signal[[]] = Signal(self)  # an epoch of the training, cut or whole
        self.passes: weakref.WeakKeyDictionary[Iteration, LoopPass] = weakref.WeakKeyDictionary()
        self.amounts = CutAmounts()
        self.has_cut, self.brief = False, _BRIEF
        self.cuts_training = True  # unless its loop will be left by other means
        self.at_last_batch: LoopPass | None = None  # it has skipped there, and the loop is training on that
        self._main = threading.main_thread().ident
        self._whole: weakref.WeakSet[object] = weakref.WeakSet()  # loaders whose epoch has ended by itself
        self._first_batches = 0  # that the training asked for before its first backward pass
        self._reports: collections.Counter[int] = collections.Counter()
        self._has_joined = False

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), backward]

    @cuts.asking.hear
    def _on_asking(self, iteration: Iteration) -> None:
        if threading.get_ident() != self._main:  # how far another thread has got differs between ranks
            return
        if (own := self.passes.get(iteration)) is None:
            own = self.passes[iteration] = LoopPass(threads.site(), backward.total, steps.count)
            if self._may_report(own):
                outbox.post(PassBegan(own.site))
        if own.length is None and own.asked < _BRIEF and (loader := iteration.loader()) is not None:
            own.length = samplers.length(loader)
        own.asked += 1
        own.has_collectives |= own.asked > _BRIEF and collectives.entered > own.collectives_at
        own.collectives_at = collectives.entered
        if iteration.rest != "all":
            return
        if own.has_spanned_training:
            self._end_training_in_time(iteration, own)
        elif own.steps_before and own.asked >= self._batches_that_show_no_training() and not _counts_its_batches(True):
            iteration.rest = "last"

    def _batches_that_show_no_training(self) -> int:
        return max(self.brief, self._first_batches + 1) if torch.is_grad_enabled() else self.brief

    def _end_training_in_time(self, iteration: Iteration, own: LoopPass) -> None:
        if own.wanted is None or own.asked < own.wanted or not (self.cuts_training and torch.is_grad_enabled()):
            return
        if iteration.loader() in self._whole or _counts_its_batches(False):
            return
        if own.asked > own.wanted:
            iteration.rest, iteration.is_cut = "none", iteration.given != own.length
        elif not any(other.pace and _left(other) < _left(own) for other in self.passes.values() if not other.is_over):
            iteration.rest = "last"  # of loaders that are zipped, only the shortest gets to its last batch

    @backward.beginning.hear
    def _on_backward(self, losses: object) -> None:
        if not (backward.total or steps.count):
            self._first_batches = max((own.asked for own in self.passes.values() if not own.is_over), default=1)

    @steps.counted.hear
    def _plan(self) -> None:
        for own in list(self.passes.values()):
            if own.is_over or steps.limit is None:
                continue
            taken, left, fresh = steps.count - own.steps_before, steps.limit - steps.count, own.asked - own.stepped_at
            own.pace = fresh if own.stepped_at else min(fresh, backward.total - own.backward_passes or fresh)
            own.stepped_at = own.asked
            if not own.pace:  # several steps for a batch
                own.wanted = own.asked + left * own.asked // taken
                continue
            ahead = own.asked - own.pace * taken
            own.wanted = own.asked + own.pace * left - (ahead if 0 < ahead <= _MOST_AHEAD else 0)
            own.is_training = True

    @calls.joining.hear
    def _on_join(self, *_: object) -> None:
        self._has_joined = True

    @cuts.giving.hear
    def _on_batch(self, iteration: Iteration) -> None:
        if (own := self.passes.get(iteration)) is None:
            return
        if iteration.is_cut:
            self._note_counts(iteration, own)
            self.at_last_batch = own if own.is_training and iteration.has_real_end else self.at_last_batch
        elif iteration.given == own.length:  # a Trainer knows that, and asks for no more
            self._note_whole(iteration, own)

    @cuts.ran_out.hear
    def _on_running_out(self, iteration: Iteration) -> None:
        if (own := self.passes.get(iteration)) is None or own.is_over:
            return
        own.is_over = True
        own.is_training |= own.has_spanned_training and torch.is_grad_enabled()
        self._note_counts(iteration, own) if iteration.is_cut else self._note_whole(iteration, own)
        own.has_collectives |= own.asked > 1 and iteration.is_wrapped and collectives.entered > own.collectives_at
        self.amounts.has_cut_another |= iteration.is_cut and not own.is_training
        if (own.is_training or own.has_collectives) and self._may_report(own):
            if iteration.is_cut:
                outbox.post(PassCut(own.site, steps.count))
            self._report_length(iteration, own)
        if own.is_training:
            self.at_last_batch = None
            self.ended.send()

    def end_for_trainer(self) -> None:
        """A Trainer has been told to end its epoch, and asks its loaders for no more."""
        self.has_cut, self.at_last_batch = True, None
        for iteration, own in self.passes.items():
            if own.is_training and not own.is_over:
                own.is_over = True
                self._note_counts(iteration, own)
                self._report_length(iteration, own)
        self.ended.send()

    def _note_whole(self, iteration: Iteration, own: LoopPass) -> None:
        iteration.has_real_end = True
        if own.has_spanned_training and (loader := iteration.loader()) is not None:
            self._whole.add(loader)

    def _note_counts(self, iteration: Iteration, own: LoopPass) -> None:
        self.has_cut, ranks = True, int(os.environ.get("WORLD_SIZE", 1))
        self.amounts.batches |= {iteration.given, iteration.given * ranks, steps.count, *filter(None, [own.length])}
        self.amounts.samples |= {iteration.samples, iteration.samples * ranks, *samplers.sizes(iteration.loader())}

    def _report_length(self, iteration: Iteration, own: LoopPass) -> None:
        if own.length is not None and not (own.is_training and self._has_joined):
            outbox.post(PassLength(own.site, own.length, own.is_training, iteration.given != own.length))

    def _may_report(self, own: LoopPass) -> bool:
        self._reports[own.site] += 1
        return self._reports[own.site] <= _MOST_REPORTS or (own.is_training and own.is_over and self.has_cut)


def _left(own: LoopPass) -> float:
    """Steps, until it ends by itself."""
    return float("inf") if own.length is None else (own.length - own.stepped_at) / max(own.pace, 1)


def _counts_its_batches(through_generators: bool) -> bool:
    """Whether the user's code asks with a bare `next`. It then knows how many batches it wants, and expects no end."""
    for frame in frames.outward(sys._getframe()):
        if not frames.runs_users_code(frame) or frame.f_code.co_name == "__next__":
            continue
        if _calls_next_bare(frame.f_code.co_filename, frame.f_lineno):
            return True
        if not (through_generators and frame.f_code.co_flags & inspect.CO_GENERATOR):
            break
    return False


@functools.cache
def _calls_next_bare(file: str, line: int) -> bool:
    if any(isinstance(node, ast.Try) and node.handlers for node in syntax.around(file, line)[-3:]):
        return False
    made = (node for node in ast.walk(syntax.parse(file)) if isinstance(node, ast.Call) and node.lineno == line)
    return any(isinstance(call.func, ast.Name) and call.func.id == "next" and len(call.args) == 1 for call in made)


epoch_cut = EpochCut()
