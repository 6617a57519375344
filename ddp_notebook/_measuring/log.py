"""What the parts that measure one rank share: the step under way, its files, and its random state."""

import os
import pickle
import random
import sys
import zlib

import torch

from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.measures import Measure, MeasuredStep
from ddp_notebook._taps.batches import batches
from ddp_notebook._taps.listeners import Listener


class StepLog(Listener):
    name = "measuring"
    sees_pretend_gpus = True

    def __init__(self, measure: Measure) -> None:
        self.measure, self.rank = measure, int(os.environ["RANK"])
        self.step = MeasuredStep()
        self.layouts: set[int] = set()  # digests of the names and shapes of the models that have run
        self.is_in_pass = self.is_collated_anew = False
        self._remarks: dict[str, str] = {}
        self._random: int | None = None
        self._has_drawn = False

    def say_why_down(self, reason: str) -> None:
        self.remark("cut", f"measuring failed with {reason}")

    def cut(self, why: str) -> None:
        """Ends the measuring, and not the training."""
        self.remark("cut", why)
        self.stand_down(why)

    def write(self, name: str, data: bytes) -> None:
        with open(self.measure.file(name, self.rank), "ab") as file:
            file.write(data)

    def remark(self, sort: str, text: str) -> None:
        if sort not in self._remarks and outbox.is_open():
            self._remarks[sort] = text
            self.write("remarks", pickle.dumps((sort, text)))

    def look_for_draws(self) -> int:
        """A digest of the generators' states. If the code has drawn in this step, that becomes the step's `draws`."""
        before, self._random = self._random, _random_state()
        self._has_drawn |= before not in (None, self._random)
        self.step.draws = self._random if self._has_drawn else 0
        return self._random

    @batches.entering.hear
    def before_fetching(self) -> None:
        """What a loader draws is in its batches."""
        if self._random is not None:
            self.look_for_draws()

    @batches.leaving.hear
    def after_fetching(self) -> None:
        if self._random is not None:
            self._random = None
            self.look_for_draws()

    def finish_step(self) -> None:
        self.step.is_collated_anew = self.is_collated_anew
        self.write("steps", pickle.dumps(self.step))
        self.step, self._has_drawn = MeasuredStep(), False


class Measurer(Listener):
    """It writes to the log, until that is cut. Its own failure cuts it."""

    name = "measuring"
    sees_pretend_gpus = True

    def __init__(self, log: StepLog) -> None:
        self._log, self._measure = log, log.measure

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), self._log]

    def say_why_down(self, reason: str) -> None:
        self._log.stand_down(reason)


def _random_state() -> int:
    """Changes when torch, Python or NumPy draws a number from its global generator."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    numpy = sys.modules.get("numpy.random")
    held = [bytes(state.tolist()) for state in states], random.getstate(), numpy and pickle.dumps(numpy.get_state())
    return zlib.crc32(repr(held).encode())
