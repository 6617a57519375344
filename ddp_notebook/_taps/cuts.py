"""Leaves out the middle of a pass over a DataLoader, when a listener sets its `rest`. Its length stays the real one."""

import collections
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from ddp_notebook._frameworks import FRAMEWORKS
from ddp_notebook._internals import names, patching, torch_compiler
from ddp_notebook._taps import samplers
from ddp_notebook._taps.batches import Iteration, batches
from ddp_notebook._taps.listeners import Signal, Tap

_END, _EARLY = object(), "the smoke test has ended this loader early"


def is_our_end(error: BaseException | None) -> bool:
    return isinstance(error, StopIteration) and error.value is _EARLY


class CutTap(Tap):
    name = "cut"

    def __init__(self) -> None:
        self.asking: Signal[[Iteration]] = Signal(self)  # the loop, for its next batch
        self.giving: Signal[[Iteration]] = Signal(self)
        self.ran_out: Signal[[Iteration]] = Signal(self)  # as the loop is told
        self._skip, self._count_rows = self.guarded(self._skip_to_last), self.guarded(_rows)

    def install(self) -> None:
        # Below the batch tap, whose listeners so hear of only what the loop is given.
        patching.wrap(names.NEXT_BATCH, self._on_next, below=True, finish=torch_compiler.disable)
        for framework in FRAMEWORKS:
            for loader, is_at_last in framework.loaders_that_read_ahead.items():
                patching.wrap(f"{loader}.__iter__", functools.partial(self._on_wrapper, is_at_last))
        samplers.shuffle_on_demand()

    @batches.began.hear
    def _on_pass(self, iteration: Iteration, loader: Any) -> None:
        """A loader with persistent workers keeps its iterator, which must then not keep it."""
        iteration.loader = weakref.ref(loader) if loader.persistent_workers else lambda: loader

    def _on_next(self, original: Callable[[Any], object], iterator: Any) -> object:
        if (iteration := batches.current) is None:
            return original(iterator)
        if iteration.is_wrapped:
            return self._next(iteration, original, iterator)
        self.asking.send(iteration)
        try:
            return self._give(iteration, self._next(iteration, original, iterator))
        except StopIteration:
            self.ran_out.send(iteration)
            raise

    def _on_wrapper(
        self, is_at_last: str, original: Callable[[Any], Iterator[object]], loader: Any
    ) -> Iterator[object]:
        """Its next batch is in hand before the loop asks for it, so that one is left out too."""
        iteration, own = Iteration(), original(loader)
        iteration.is_wrapped, batches.wrapping = True, iteration
        try:
            self.asking.send(iteration)
            batch = next(own, _END)
        finally:
            batches.wrapping = None
        while batch is not _END:
            yield self._give(iteration, batch)
            if iteration.loader() is not None and not getattr(loader, is_at_last):
                self.asking.send(iteration)
            rest, batch = iteration.rest, next(own, _END)
            while rest != "all" and batch is not _END and (rest == "none" or not getattr(loader, is_at_last)):
                batch, iteration.is_cut = next(own, _END), True
        self.ran_out.send(iteration)

    def _give(self, iteration: Iteration, batch: object) -> object:
        iteration.given, iteration.samples = iteration.given + 1, iteration.samples + (self._count_rows(batch) or 0)
        self.giving.send(iteration)
        return batch

    def _next(self, iteration: Iteration, original: Callable[[Any], object], iterator: Any) -> object:
        if iteration.rest == "all":
            return original(iterator)
        if iteration.rest == "none":
            raise StopIteration(_EARLY) if iteration.is_cut else StopIteration
        iteration.rest = "none"
        if not self._skip(iteration, iterator):
            return original(iterator)
        # Workers have been handed other indices already, and their batches come first.
        if not (last := collections.deque(enumerate(_until_the_end(original, iterator)), 1)):
            raise StopIteration
        iteration.is_cut |= last[0][0] > 0
        return last[0][1]

    def _skip_to_last(self, iteration: Iteration, iterator: Any) -> bool:
        """False for a stream, whose end can be reached only by reading it."""
        if (loader := iteration.loader()) is None or isinstance(loader.dataset, IterableDataset):
            iteration.is_cut = True
            return False
        last = samplers.last_batch(loader, names.INDICES_TO_COME.of(iterator))
        names.INDICES_TO_COME.put(iterator, iter(last.indices))
        iteration.is_cut, iteration.has_real_end = last.has_skipped, last.is_real
        return True


def _rows(batch: object) -> int:
    """Its samples, going by its first part."""
    while isinstance(batch, (Mapping, list, tuple)) and batch:
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if not (isinstance(first, (Mapping, list, tuple)) or getattr(first, "ndim", False)):
            return len(batch)
        batch = first
    return len(batch) if getattr(batch, "ndim", 0) else 1  # type: ignore[arg-type]


def _until_the_end(original: Callable[[Any], object], iterator: Any) -> Iterator[object]:
    while True:
        try:
            yield original(iterator)
        except StopIteration:
            return


cuts = CutTap()
