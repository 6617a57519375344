"""Reports the start of each pass over a DataLoader that feeds training, and times every fetch."""

import collections
import itertools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.data import Epoch
from ddp_notebook._internals import torch_distributed
from ddp_notebook._probes import backlog, digests, seams, shards
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.base import Probe, Watch
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import Meeting
from ddp_notebook._protocol.events import Idle
from ddp_notebook._stacks import threads

PROBE = "data"
_MAX_INDICES, _MAX_DIGESTS = 4096, 16  # kept from the start of a pass
_MAX_PASSES = 4  # reported for each line that iterates, and each model
_MAX_OPEN = 8
_MADE = (DataLoader, DistributedSampler)

_serials: dict[int, int] = {}
_numbers = itertools.count()


class _Pass:
    def __init__(self, loader: Any, made_at: weakref.WeakKeyDictionary[Any, int]) -> None:
        self.plan, self.site = shards.plan(loader), threads.site()
        makers = [made_at.get(part, 0) for part in (shards.sampler_of(loader), loader) if isinstance(part, _MADE)]
        self.sites, self.dataset = (*makers, self.site), _serial(loader.dataset)
        self.ordered: collections.deque[list[int]] = collections.deque(maxlen=_MAX_INDICES)
        self.indices: list[int] = []
        self.batches: list[Reading[int]] = []
        self.fed: list[Reading[int]] = []
        self.rows: list[Reading[list[list[float]]]] = []  # for each batch
        self.model: Meeting | None = None
        self.fetched = self.trained = 0
        self.is_exhausted = False
        self.seed = torch.initial_seed() if shards.may_follow_seed(loader) else None

    def is_full(self) -> bool:
        return len(self.batches) == _MAX_DIGESTS and (len(self.indices) >= _MAX_INDICES or not self.ordered)

    def add(self, batch: object) -> None:
        self.fetched += 1
        if len(self.batches) < _MAX_DIGESTS:
            self.batches.append(digests.of_batch(batch))
        if self.ordered and len(self.indices) < _MAX_INDICES:
            indices = self.ordered.popleft()
            if self.plan.share and indices:
                self.rows.append(digests.of_rows(batch, len(indices)))
            self.indices += indices

    def has_trained(self) -> bool:
        """One batch that was only looked at, or validation, does not count."""
        return self.trained >= (1 if self.is_exhausted and self.fetched == 1 else 2)

    def event(self, model: Meeting) -> Epoch:
        by_column = zip(*(sums.value for sums in self.rows), strict=False)
        columns = [tuple(itertools.chain.from_iterable(column)) for column in by_column]
        return Epoch(
            model,
            self.site,
            self.sites,
            self.plan.sampler,
            self.dataset,
            tuple(self.indices),
            tuple(digest.value for digest in self.batches),
            tuple(digest.value for digest in self.fed),
            self.plan.shuffled,
            self.plan.settings,
            self.plan.share,
            tuple(columns),
            self.seed,
        )


def _is_number(index: object) -> bool:
    """A data set may also be indexed by names, slices or arrays."""
    return hasattr(index, "__index__") and not getattr(index, "ndim", 0)


def _serial(dataset: object) -> int:
    """Equal for passes over one data set. An id alone would not do: a new data set can take over a freed one's."""
    key = id(dataset)
    if key not in _serials:
        try:
            weakref.finalize(dataset, _serials.pop, key).atexit = False
        except TypeError:  # a list takes no weak reference, so its passes are told apart by their content
            return next(_numbers)
        _serials[key] = next(_numbers)
    return _serials[key]


class Loaders(Probe):
    name = PROBE

    def __init__(self, watch: Watch) -> None:
        self._clock = watch.clock
        self.batches = 0
        self._has_told_of_an_empty_one = False
        self._made_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._by_iterator: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._starting: _Pass | None = None  # workers are handed indices before `iter` returns
        self._open: list[_Pass] = []
        self._fetched: list[_Pass] = []  # since the last backward pass
        self._feeding: list[_Pass] = []
        self._reported: collections.Counter[tuple[int, Meeting]] = collections.Counter()

    def install(self) -> None:
        seams.wrap(torch_distributed.NEXT_BATCH, self._on_next)
        seams.wrap(torch_distributed.NEXT_INDICES, self._on_indices)
        seams.wrap((DataLoader, "__iter__"), self._on_iter)
        for kind in _MADE:
            seams.wrap((kind, "__init__"), self._on_init)

    @seams.guarded(PROBE)
    def on_forward(self, inputs: object) -> None:
        for passing in self._current():
            if len(passing.fed) < _MAX_DIGESTS:
                passing.fed.append(digests.of_batch(inputs))

    @seams.guarded(PROBE)
    def on_backward(self, model: Meeting) -> None:
        self._feeding, self._fetched = self._current(), []
        for passing in self._feeding:
            passing.model = passing.model or model
            passing.trained += 1
            if passing.is_full() and passing.trained >= _MAX_DIGESTS:
                self._close(passing)

    def finish(self, *, failed: bool) -> None:
        for passing in list(self._open):
            self._close(passing)

    def _current(self) -> list[_Pass]:
        """The passes that the batch in hand came from: the last one fetched from, and those zipped with it."""
        if not self._fetched:
            return [passing for passing in self._feeding if passing.trained < passing.fetched]  # fetched ahead
        last = self._fetched[-1]
        return [passing for passing in self._fetched if passing.site == last.site]

    def _close(self, passing: _Pass) -> None:
        if passing in self._open:
            self._open.remove(passing)
            model = passing.model
            if model and passing.has_trained() and self._reported[passing.site, model] < _MAX_PASSES:
                self._reported[passing.site, model] += 1
                readings: list[Reading[Any]] = [*passing.batches, *passing.fed, *passing.rows]
                backlog.after(readings, PROBE, lambda: outbox.post(passing.event(model)))

    def _on_init(self, original: Callable[..., None], made: Any, /, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        self._remember(made)

    @seams.guarded(PROBE)
    def _remember(self, made: Any) -> None:
        self._made_at[made] = threads.site()

    def _on_iter(self, original: Callable[..., Any], loader: Any) -> Any:
        start, self._starting = time.perf_counter(), self._begin(loader)
        try:
            iterator = original(loader)
            if self._starting is not None:
                self._by_iterator[iterator] = self._starting
            return iterator
        finally:
            self._starting = None
            self._spent(start)

    @seams.guarded(PROBE)
    def _begin(self, loader: Any) -> _Pass:
        passing = _Pass(loader, self._made_at)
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
    def _observe_indices(self, passing: _Pass | None, indices: Any) -> None:
        listed = indices if isinstance(indices, list) else [indices]
        if passing is None or passing not in self._open or len(passing.indices) >= _MAX_INDICES:
            return
        if set(map(type, listed)) == {int} or all(map(_is_number, listed)):
            passing.ordered.append(list(map(passing.plan.resolve, listed)))

    def _on_next(self, original: Callable[..., Any], iterator: Any) -> Any:
        start, passing = time.perf_counter(), self._by_iterator.get(iterator)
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
            self._spent(start)
        if passing is not None:
            self._observe_batch(passing, batch)
        return batch

    @seams.guarded(PROBE)
    def _observe_end(self, passing: _Pass) -> None:
        if not passing.fetched and passing in self._open and not self._has_told_of_an_empty_one:
            self._has_told_of_an_empty_one = True
            fix = "Check the data set's length on each rank, and drop_last with the batch size."
            outbox.post(Idle("loader", "A DataLoader gave no batch.", fix, frames.users()))

    @seams.guarded(PROBE)
    def _observe_batch(self, passing: _Pass, batch: object) -> None:
        self.batches += 1
        if torch.is_grad_enabled():
            self._fetched = [*(other for other in self._fetched[-_MAX_OPEN:] if other is not passing), passing]
        if passing in self._open:
            passing.add(batch)

    def _spent(self, start: float) -> None:
        if threading.current_thread() is threading.main_thread():
            self._clock.data += time.perf_counter() - start
