"""Reports the start of each pass over a DataLoader that feeds training, and times every fetch."""

import collections
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from ddp_notebook._code import frames
from ddp_notebook._internals import torch_distributed, wrapping
from ddp_notebook._probes import augmenting, backlog, digests, seams, shards
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.base import Watch
from ddp_notebook._probes.epochs import MADE, MAX_DIGESTS, MAX_INDICES, Pass
from ddp_notebook._probes.passes import Listener
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Idle
from ddp_notebook._stacks import threads

PROBE = "data"
_MAX_PASSES = 4  # reported for each line that iterates, and each model
_MAX_OPEN = 8


def _is_number(index: object) -> bool:
    """A data set may also be indexed by names, slices or arrays."""
    return hasattr(index, "__index__") and not getattr(index, "ndim", 0)


class Loaders(Listener):
    name = PROBE

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._clock = watch.clock
        self.batches = 0
        self._has_told_of_an_empty_one = False
        self._made_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._by_iterator: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._starting: Pass | None = None  # workers are handed indices before `iter` returns
        self._board: augmenting.Board | None = None  # of the pass that is being started or fetched from
        self._first_epochs: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()
        self.is_fetching = False
        self.started = 0  # passes
        self.evaluated: Pass | None = None  # it has given its last batch, and nothing was trained since it began
        self._open: list[Pass] = []
        self._fetched: list[Pass] = []  # since the last backward pass
        self._feeding: list[Pass] = []
        self._reported: collections.Counter[tuple[int, CallId]] = collections.Counter()

    def install(self) -> None:
        seams.wrap(torch_distributed.NEXT_BATCH, self._on_next)
        seams.wrap(torch_distributed.NEXT_INDICES, self._on_indices)
        seams.wrap((DataLoader, "__iter__"), self._on_iter)
        wrapping.wrap(torch_distributed.FETCH, self._on_fetch)
        for kind in MADE:
            seams.wrap((kind, "__init__"), self._on_init)

    @seams.guarded(PROBE)
    def on_model(self, model: CallId, module: torch.nn.Module, inputs: object) -> None:
        for passing in self._current():
            if len(passing.fed) < MAX_DIGESTS:
                passing.fed.append(digests.of_batch(inputs))

    @seams.guarded(PROBE)
    def trains(self, model: CallId) -> None:
        """A backward pass has reached this model."""
        self._feeding, self._fetched, self.evaluated = self._current(), [], None
        for passing in self._feeding:
            passing.model = passing.model or model
            passing.trained += 1
            if passing.is_full() and passing.trained >= MAX_DIGESTS:
                self._close(passing)

    def finish(self, *, failed: bool) -> None:
        for passing in list(self._open):
            self._close(passing)

    def begin_again(self) -> None:
        self._reported.clear()

    def _current(self) -> list[Pass]:
        """The passes that the batch in hand came from: the last one fetched from, and those zipped with it."""
        if not self._fetched:
            return [passing for passing in self._feeding if passing.trained < passing.fetched]  # fetched ahead
        last = self._fetched[-1]
        return [passing for passing in self._fetched if passing.site == last.site]

    def _close(self, passing: Pass) -> None:
        if passing in self._open:
            self._open.remove(passing)
            model = passing.model
            if model and passing.has_trained() and self._reported[passing.site, model] < _MAX_PASSES:
                self._reported[passing.site, model] += 1
                readings: list[Reading[Any]] = [*passing.batches, *passing.fed, *passing.rows]
                backlog.after(readings, PROBE, lambda: list(map(outbox.post, passing.events(model))))

    def _on_init(self, original: Callable[..., None], made: Any, /, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        self._remember(made)

    @seams.guarded(PROBE)
    def _remember(self, made: Any) -> None:
        self._made_at[made] = threads.site()

    def _on_iter(self, original: Callable[..., Any], loader: Any) -> Any:
        start, self._starting = time.perf_counter(), self._begin(loader)
        self._board = self._starting.board if self._starting else None
        try:
            iterator = original(loader)
            if self._starting is not None:
                self._by_iterator[iterator] = self._starting
            return iterator
        finally:
            self._starting = self._board = None
            self._spent(start)

    @seams.guarded(PROBE)
    def _begin(self, loader: Any) -> Pass:
        passing = Pass(loader, self._made_at)
        self.started, self.evaluated = self.started + 1, None
        if loader.persistent_workers:
            first = self._first_epochs.setdefault(loader, epochs := shards.epochs(loader.dataset))
            passing.unheard = next((name for name, epoch in epochs.items() if first.get(name, epoch) != epoch), "")
        over = [old for old in self._open if old.site == passing.site and old.trained and old.is_exhausted]
        idle = [old for old in self._open if not old.trained] or self._open
        for old in over or idle[: len(self._open) >= _MAX_OPEN]:
            self._close(old)
        self._open.append(passing)
        return passing

    def _on_indices(self, original: Callable[..., Any], iterator: Any) -> Any:
        indices = original(iterator)
        self._observe_indices(self._starting or self._by_iterator.get(iterator), indices)
        return indices

    @seams.guarded(PROBE)
    def _observe_indices(self, passing: Pass | None, indices: Any) -> None:
        listed = indices if isinstance(indices, list) else [indices]
        if passing is None or passing not in self._open or len(passing.indices) >= MAX_INDICES:
            return
        if set(map(type, listed)) == {int} or all(map(_is_number, listed)):
            passing.ordered.append(list(map(passing.plan.resolve, listed)))

    def _on_next(self, original: Callable[..., Any], iterator: Any) -> Any:
        start, passing = time.perf_counter(), self._by_iterator.get(iterator)
        self._board, self.is_fetching = passing.board if passing else None, True
        try:
            batch = original(iterator)
        except StopIteration:
            if passing is not None:
                passing.is_exhausted = True
                self._observe_end(passing)
                # Nothing was trained on it, so it was validation, and what comes next is not its doing.
                self._fetched = [other for other in self._fetched if other is not passing or passing.trained]
            raise
        finally:
            self._board, self.is_fetching = None, False
            self._spent(start)
        if passing is not None:
            self._observe_batch(passing, batch)
        return batch

    def _on_fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        """It also runs in forked workers."""
        if (board := self._board) is None or not board.is_blank():
            return original(fetcher, indices)
        with board.noting(fetcher):
            return original(fetcher, indices)

    @seams.guarded(PROBE)
    def _observe_end(self, passing: Pass) -> None:
        if not passing.fetched and passing in self._open and not self._has_told_of_an_empty_one:
            self._has_told_of_an_empty_one = True
            fix = "Check the data set's length on each rank, and drop_last with the batch size."
            outbox.post(Idle("loader", "A DataLoader gave no batch.", fix, frames.users()))

    @seams.guarded(PROBE)
    def _observe_batch(self, passing: Pass, batch: object) -> None:
        self.batches += 1
        if torch.is_grad_enabled():
            self._fetched = [*(other for other in self._fetched[-_MAX_OPEN:] if other is not passing), passing]
        if passing in self._open:
            passing.add(batch)
            if passing.fetched == passing.length and not passing.trained:
                self.evaluated = passing

    def _spent(self, start: float) -> None:
        if threading.current_thread() is threading.main_thread():
            self._clock.data += time.perf_counter() - start
