"""What the parts that measure one rank share: the step under way, its files, and its random state."""

import os
import pickle
import random
import sys
import zlib

import torch

from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.measures import Measure, MeasuredStep, RankPart
from ddp_notebook._taps.batches import batches
from ddp_notebook._taps.listeners import Listener


class StepLog(Listener):
    name = "measuring"
    sees_pretend_gpus = True

    def __init__(self, measure: Measure) -> None:
        self.measure, self.rank = measure, int(os.environ["RANK"])
        self.step = MeasuredStep()
        self.layouts: set[int] = set()  # digests of the names and shapes of the models that have run
        self.parts: dict[int, list[RankPart]] = {}  # by the id of a divided parameter, those that this process has
        self.divided_layers: set[int] = set()  # the ids of those that hold only such parameters, and of their parts
        self.is_in_pass = self.is_collated_anew = False
        self._remarks: dict[str, str] = {}
        self._random: tuple[int, ...] | None = None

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

    def look_for_draws(self) -> tuple[int, ...]:
        """Digests of the generators' states. If the code has drawn in this step, they become the step's `draws`."""
        before, self._random = self._random, _random_states()
        self.step.generators |= {at for at, state in enumerate(before or ()) if state != self._random[at]}
        self.step.draws = self._random if self.step.generators else ()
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
        self.step = MeasuredStep()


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


def _random_states() -> tuple[int, ...]:
    """Of the global generators of torch, the GPU, Python and NumPy."""
    gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else ()
    numpy = sys.modules.get("numpy.random")
    others = repr(random.getstate()).encode(), pickle.dumps(numpy and numpy.get_state())
    return tuple(map(zlib.crc32, (bytes(torch.get_rng_state().tolist()), bytes(gpu), *others)))
