"""What the parts that measure one rank share: the step under way, its files, and its random state."""

import contextlib
import functools
import os
import pickle
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.measures import Measure, Step
from ddp_notebook._training import gradients

R = TypeVar("R")


class Notebook:
    def __init__(self, measure: Measure) -> None:
        self.measure, self.rank = measure, int(os.environ["RANK"])
        self.step, self.number = Step(), 0  # the latter counts the first optimizer's
        self.layouts: set[int] = set()  # digests of the names and shapes of the models that have run
        self.is_collated_anew = False
        self._remarks: dict[str, str] = {}
        self._random: int | None = None
        self._has_drawn = False

    @property
    def is_open(self) -> bool:
        return "cut" not in self._remarks and outbox.is_open()

    def write(self, name: str, data: bytes) -> None:
        with open(self.measure.file(name, self.rank), "ab") as file:
            file.write(data)

    def remark(self, sort: str, text: str) -> None:
        if sort not in self._remarks and outbox.is_open():
            self._remarks[sort] = text
            self.write("remarks", pickle.dumps((sort, text)))

    def safely(self, function: Callable[..., R]) -> Callable[..., R | None]:
        """A failure ends the measuring, and not the training."""

        @functools.wraps(function)
        def call(*args: Any) -> R | None:
            try:
                return function(*args) if self.is_open else None
            except Exception as error:
                self.remark("cut", f"measuring failed with {type(error).__name__}: {str(error)[:200]}")
                return None

        return call

    def look_for_draws(self) -> int:
        """A digest of the generators' states. If the code has drawn in this step, that becomes the step's `draws`."""
        before, self._random = self._random, zlib.crc32(repr(gradients.random_state()).encode())
        self._has_drawn |= before not in (None, self._random)
        self.step.draws = self._random if self._has_drawn else 0
        return self._random

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """What a loader draws is in its batches."""
        if self._random is not None and self.is_open:
            self.look_for_draws()
        try:
            yield
        finally:
            if self._random is not None and self.is_open:
                self._random = None
                self.look_for_draws()

    def turn_the_page(self) -> None:
        self.step.is_collated_anew = self.is_collated_anew
        self.write("steps", pickle.dumps(self.step))
        self.step, self._has_drawn = Step(), False
