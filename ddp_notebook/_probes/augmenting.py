"""Notes what a loader draws and shuffles for a pass's first batch, in the rank or in each forked worker."""

import contextlib
import json
import mmap
import pickle
import random
import sys
import weakref
import zlib
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ddp_notebook._probes import shards
from ddp_notebook._taps import shuffles
from ddp_notebook._taps.batches import Iteration, batches
from ddp_notebook._taps.listeners import Listener

Draws = tuple[tuple[str, int], ...]  # each generator that was drawn from, and a digest of its state afterwards
_SLOT, _MOST_GENERATORS, _LONGEST_NAME = 1024, 8, 60


class Board:
    """Memory that a rank shares with the workers that it forks."""

    def __init__(self, workers: int, *, is_for_shuffles: bool) -> None:
        self._slots, self.is_for_shuffles = max(workers, 1), is_for_shuffles
        self._memory = mmap.mmap(-1, _SLOT * self._slots + 1)

    @property
    def has_shuffled(self) -> bool:
        return bool(self._memory[-1])

    def note_a_shuffle(self) -> None:
        self._memory[-1] = 1

    def is_blank(self) -> bool:
        return self._start() < _SLOT * self._slots and not self._memory[self._start()]

    def write(self, draws: Draws) -> None:
        text = json.dumps(draws[:_MOST_GENERATORS]).encode()
        self._memory[self._start() : self._start() + len(text)] = text

    def read(self) -> tuple[Draws, ...]:
        texts = (self._memory[slot * _SLOT : (slot + 1) * _SLOT].rstrip(b"\0") for slot in range(self._slots))
        return tuple(tuple(map(tuple, json.loads(text))) if text.endswith(b"]") else () for text in texts)

    def _start(self) -> int:
        worker = get_worker_info()
        return _SLOT * worker.id if worker else 0


class Augmenting(Listener):
    name = "augmentation"
    works_in_children = True

    def __init__(self) -> None:
        self.boards: weakref.WeakKeyDictionary[Iteration, Board] = weakref.WeakKeyDictionary()
        self._before: dict[str, int] = {}
        self._hearing = contextlib.ExitStack()

    @batches.entering.hear
    def _on_entering(self) -> None:
        """Workers that are forked now go on hearing."""
        if (iteration := batches.current) and (board := self.boards.get(iteration)) and board.is_for_shuffles:
            # What a data set shuffles inside a sample is no order of the samples.
            self._hearing = shuffles.hearing(lambda: None if iteration.was_read else board.note_a_shuffle())

    @batches.leaving.hear
    def _on_leaving(self) -> None:
        self._hearing.close()

    @batches.fetched.hear
    def _on_batch(self, iteration: Iteration, batch: object) -> None:
        if board := self.boards.get(iteration):
            board.is_for_shuffles = False

    @batches.reading.hear
    def _on_reading(self, iteration: Iteration, dataset: object) -> None:
        self._before = _states(dataset) if (board := self.boards.get(iteration)) and board.is_blank() else {}

    @batches.read.hear
    def _on_read(self, iteration: Iteration, dataset: object) -> None:
        if (before := self._before) and (board := self.boards.get(iteration)):
            board.write(tuple(pair for pair in _states(dataset).items() if before.get(pair[0], pair[1]) != pair[1]))


def _states(dataset: object) -> dict[str, int]:
    return {name: zlib.crc32(pickle.dumps(state)) for name, state in _generators(dataset).items()}


def _generators(dataset: object) -> dict[str, object]:
    numpy: Any = sys.modules.get("numpy.random")
    kinds = (random.Random, torch.Generator, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    generators: dict[str, Any] = {"torch's generator": torch.default_generator, "Python's random": random.getstate()}
    if numpy:
        generators["numpy.random"] = numpy.get_state(legacy=False)
    for path, part in shards.parts(dataset, "dataset"):
        if type(part) in kinds and part is not torch.default_generator:
            generators[ascii(path)[1:-1][-_LONGEST_NAME:]] = part
    return {
        name: generator.get_state().tolist() if type(generator) is torch.Generator else generator
        for name, generator in generators.items()
    }
