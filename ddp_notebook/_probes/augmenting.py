"""Notes which generators a data set draws from for a pass's first batch, in the rank or in each forked worker."""

import contextlib
import json
import mmap
import pickle
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ddp_notebook._internals import torch_cuda
from ddp_notebook._probes import shards

Draws = tuple[tuple[str, int], ...]  # each generator that was drawn from, and a digest of its state afterwards
_SLOT, _MOST_GENERATORS, _LONGEST_NAME = 1024, 8, 60


class Board:
    """Memory that a rank shares with the workers that it forks."""

    def __init__(self, workers: int) -> None:
        self._slots = max(workers, 1)
        self._memory = mmap.mmap(-1, _SLOT * self._slots)

    def is_blank(self) -> bool:
        return self._start() < len(self._memory) and not self._memory[self._start()]

    @contextlib.contextmanager
    def noting(self, fetcher: Any) -> Iterator[None]:
        """Collating is left out: its masks are drawn as dropout's are."""
        before, collate = _states(fetcher.dataset), fetcher.collate_fn

        def note_and_collate(samples: object) -> object:
            drawn = [pair for pair in _states(fetcher.dataset).items() if before.get(pair[0], pair[1]) != pair[1]]
            text = json.dumps(drawn[:_MOST_GENERATORS]).encode()
            self._memory[self._start() : self._start() + len(text)] = text
            return collate(samples)

        fetcher.collate_fn = note_and_collate
        try:
            yield
        finally:
            fetcher.collate_fn = collate

    def read(self) -> tuple[Draws, ...]:
        texts = (self._memory[slot * _SLOT : (slot + 1) * _SLOT].rstrip(b"\0") for slot in range(self._slots))
        return tuple(tuple(map(tuple, json.loads(text))) if text.endswith(b"]") else () for text in texts)

    def _start(self) -> int:
        worker = get_worker_info()
        return _SLOT * worker.id if worker else 0


def _states(dataset: object) -> dict[str, int]:
    """Empty if the user's objects make it fail: a worker has no way to report that."""
    with contextlib.suppress(Exception), torch_cuda.without_modes():
        return {name: zlib.crc32(pickle.dumps(state)) for name, state in _generators(dataset).items()}
    return {}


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
