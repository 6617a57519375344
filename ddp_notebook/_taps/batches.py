"""Passes over DataLoaders, and their batches."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

from torch.utils.data import DataLoader

from ddp_notebook._internals import names, patching
from ddp_notebook._taps import listeners
from ddp_notebook._taps.listeners import Signal, Tap


class Iteration:
    """Stands for one pass over a loader, for as long as its iterator lives. Listeners key weakly by it."""

    was_read = False  # in this process
    # The rest is for `_taps/cuts.py`.
    rest: Literal["all", "last", "none"] = "all"  # which of the batches to come it is to give
    given = samples = 0  # to the loop so far
    is_cut = False  # some were left out
    has_real_end = False  # the last batch that it gave is the loader's own last
    is_wrapped = False  # another loader reads it ahead, and hands its batches on
    loader: Callable[[], Any] = staticmethod(lambda: None)  # None if it is not known


class BatchTap(Tap):
    name = "batch"
    needs = (names.NEXT_BATCH, names.NEXT_INDICES)
    works_in_children = True

    def __init__(self) -> None:
        self.began: Signal[[Iteration, Any]] = Signal(self)  # with the loader
        self.ordered: Signal[[Iteration, Any]] = Signal(self)  # the indices of a batch that is yet to come
        self.fetched: Signal[[Iteration, object]] = Signal(self)
        self.ran_out: Signal[[Iteration]] = Signal(self)
        self.entering: Signal[[]] = Signal(self)  # a loader's own code, for `iter` or `next`
        self.leaving: Signal[[]] = Signal(self)
        # Around the reading of a pass's first samples from this data set, in the rank or in each forked worker.
        self.reading: Signal[[Iteration, object]] = Signal(self)
        self.read: Signal[[Iteration, object]] = Signal(self)
        self.count = 0
        self.seconds = 0.0  # that the main thread has spent in loaders
        self.current: Iteration | None = None  # whose loader's code is running
        self.wrapping: Iteration | None = None  # the next pass to begin is this one
        self._main = threading.main_thread().ident
        self._iterations: weakref.WeakKeyDictionary[Any, Iteration] = weakref.WeakKeyDictionary()
        self._starting: Iteration | None = None  # workers are forked, and handed indices, before `iter` returns

    def install(self) -> None:
        listeners.wrap((DataLoader, "__iter__"), self._on_iter)
        listeners.wrap(names.NEXT_BATCH, self._on_next)
        listeners.wrap(names.NEXT_INDICES, self._on_indices)
        patching.wrap(names.FETCH, self._on_fetch)

    def stand_in(self, play: Callable[[Any], Iterator[object] | None], length: Callable[[Any], int | None]) -> None:
        """Where these give an answer for a loader, it takes the place of the loader's own."""
        patching.wrap((DataLoader, "__iter__"), lambda original, loader: play(loader) or original(loader))
        patching.wrap((DataLoader, "__len__"), lambda own, loader: own(loader) if (n := length(loader)) is None else n)

    def _on_iter(self, original: Callable[..., Any], loader: Any) -> Any:
        iteration, self.wrapping = self.wrapping or Iteration(), None
        self.began.send(iteration, loader)
        self._starting = iteration
        try:
            iterator = self._inside(iteration, original, loader)
        finally:
            self._starting = None
        self._iterations[iterator] = iteration
        return iterator

    def _on_next(self, original: Callable[..., Any], iterator: Any) -> Any:
        if (iteration := self._iterations.get(iterator)) is None:  # it was made by other means than `iter`
            iteration = self._iterations[iterator] = Iteration()
        try:
            batch = self._inside(iteration, original, iterator)
        except StopIteration:
            self.ran_out.send(iteration)
            raise
        self.count += 1
        self.fetched.send(iteration, batch)
        return batch

    def _inside(self, iteration: Iteration, original: Callable[..., Any], argument: object) -> Any:
        start, self.current = time.perf_counter(), iteration
        self.entering.send()
        try:
            return original(argument)
        finally:
            self.current = None
            self.leaving.send()
            if threading.get_ident() == self._main:
                self.seconds += time.perf_counter() - start

    def _on_indices(self, original: Callable[..., Any], iterator: Any) -> Any:
        indices = original(iterator)
        if iteration := self._starting or self._iterations.get(iterator):
            self.ordered.send(iteration, indices)
        return indices

    def _on_fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        """Collating is left out: its masks are drawn as dropout's are."""
        if (iteration := self.current) is None or iteration.was_read:
            return original(fetcher, indices)
        iteration.was_read, collate = True, fetcher.collate_fn

        def tell_and_collate(samples: object) -> object:
            self.read.send(iteration, fetcher.dataset)
            return collate(samples)

        self.reading.send(iteration, fetcher.dataset)
        with patching.replace((fetcher, "collate_fn"), tell_and_collate):
            return original(fetcher, indices)


batches = BatchTap()
