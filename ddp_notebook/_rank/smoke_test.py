"""Joins the parts of a smoke test in a rank: the cut, what may not follow the training, and what was reached."""

import collections
import errno
import os
import traceback
from collections.abc import Callable
from typing import NoReturn

from ddp_notebook._code import frames
from ddp_notebook._probes.stages import Stages
from ddp_notebook._probes.unreached import Coverage
from ddp_notebook._protocol import outbox
from ddp_notebook._rank import cut_failures
from ddp_notebook._rank.after_training import AfterTraining
from ddp_notebook._rank.step_limit import StepLimit
from ddp_notebook._stacks import failures
from ddp_notebook._taps.epoch_cut import epoch_cut
from ddp_notebook._taps.files import files
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps


class SmokeTest(Listener):
    name = "smoke-test"

    def __init__(self, limit: StepLimit, scratch: str, end_in_place: Callable[[], NoReturn], *, watch: bool) -> None:
        self.after_training = AfterTraining(scratch, limit, end_in_place)
        self._limit, self._written = limit, collections.deque[str](maxlen=16)
        epoch_cut.start()
        self._coverage = Coverage().start() if watch else None
        if watch:
            Stages().start()
        limit.on_epoch_end, failures.is_suspect = epoch_cut.end_for_trainer, self._is_suspect

    def rests_on(self) -> list[Listener]:
        """If no loader can be cut, the code still runs on after the last step, and must still be held back."""
        return [steps, files]

    @steps.counted.hear
    def _on_step(self) -> None:
        if self._limit.is_spent:
            self.after_training.shut()

    @epoch_cut.ended.hear
    def _on_epoch_end(self) -> None:
        self.after_training.shut()

    @files.opening.hear
    def _on_open(self, path: object, mode: object, flags: int) -> None:
        if flags & os.O_CREAT:
            self._written.append(str(path))

    @run.ended.hear
    def _on_end(self, failed: bool) -> None:
        if failed and not self._limit.has_other_doubts() and (own := epoch_cut.at_last_batch):
            number = f", which is batch {own.length:,} of the real run" if own.length else ""
            outbox.note(f"The smoke test had skipped to the epoch's last batch{number}.")

    def _is_suspect(self, error: BaseException) -> bool:
        """In doubt, it is."""
        if not epoch_cut.has_cut or self._limit.has_other_doubts() or failures.is_disconnection(error):
            return False
        if isinstance(error, OSError):
            return self.guarded(self._misses_a_save)(error) is not False
        return self.guarded(cut_failures.may_be_from_the_cut)(error, epoch_cut.amounts) is not False

    def _misses_a_save(self, error: OSError) -> bool:
        """Whether a file that is not there to be read may be one that a longer run would have saved."""
        if error.errno not in (None, errno.ENOENT) or str(error.filename) in self._written:
            return False
        stack = [frames.locate(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        return self._coverage is None or self._coverage.has_skipped_a_save(stack)
