"""What is kept of one pass over a DataLoader."""

import collections
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ddp_notebook._diagnose.faults.data import Epoch
from ddp_notebook._diagnose.faults.dropped import Sharded
from ddp_notebook._diagnose.faults.randomness import Augmented
from ddp_notebook._probes import augmenting, digests, shards
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Event
from ddp_notebook._stacks import threads
from ddp_notebook._taps.steps import steps

MAX_INDICES, MAX_DIGESTS = 4096, 16  # kept from the start of a pass
_TELLING_BATCH = 4  # samples, which no two shuffles of a stream begin with by chance
_MADE = (DataLoader, DistributedSampler)

_serials: dict[int, int] = {}
_numbers = itertools.count()


class LoaderPass:
    def __init__(self, loader: Any, made_at: weakref.WeakKeyDictionary[Any, int]) -> None:
        self.plan, self.site = shards.plan(loader), threads.site()
        makers = [made_at.get(part, 0) for part in (shards.sampler_of(loader), loader) if isinstance(part, _MADE)]
        self.sites, self.dataset = (*makers, self.site), _serial(loader.dataset)
        self.ordered: collections.deque[list[int]] = collections.deque(maxlen=MAX_INDICES)
        self.indices: list[int] = []
        self.batches: list[Reading[int]] = []
        self.fed: list[Reading[int]] = []
        self.rows: list[Reading[list[list[float]]]] = []  # for each batch
        self.model: CallId | None = None
        self.fetched = self.trained = 0
        self.is_exhausted = False
        self.seed = torch.initial_seed() if shards.may_follow_seed(loader) else None
        is_stream = isinstance(loader.dataset, IterableDataset)
        self.workers = loader.num_workers if is_stream else 0
        self.board = augmenting.Board(loader.num_workers, is_for_shuffles=self.plan.shuffled is None)
        self.division, self.length = shards.division(loader), shards.length(loader)
        self.batch_size, self.is_a_large_batch = 0, (loader.batch_size or 0) >= _TELLING_BATCH
        self.is_a_share = self.division is not None or shards.is_dealt_out(loader)
        self.samples = self.division.share if self.division else 0  # that it gives
        self.in_order: int | None = None  # of `indices`, before a smoke test skipped to the last batch
        self.follows: LoaderPass | None = None  # it is the next epoch, of which a smoke test sees only the start
        self.unheard = ""  # an attribute of the data set that has changed since its workers started

    def is_full(self) -> bool:
        return len(self.batches) == MAX_DIGESTS and (len(self.indices) >= MAX_INDICES or not self.ordered)

    def add(self, batch: object, *, has_skipped: bool) -> None:
        self.fetched += 1
        if has_skipped and self.in_order is None:
            self.in_order = len(self.indices)
            while len(self.ordered) > 1:
                self.ordered.popleft()
        if len(self.batches) < MAX_DIGESTS:
            self.batches.append(digests.of_batch(batch))
            if self.workers > 1:
                self.rows.append(digests.of_rows(batch))
        if self.ordered and len(self.indices) < MAX_INDICES:
            indices = self.ordered.popleft()
            if self.plan.share and indices:
                self.rows.append(digests.of_rows(batch, len(indices)))
            self.indices += indices
            self.batch_size = self.batch_size or len(indices)

    def has_trained(self) -> bool:
        """One batch that was only looked at, or validation, does not count."""
        if self.follows and self.follows.has_trained():
            # A step with a closure, as Lightning's, is refused before its backward pass.
            return self.trained > 0 or (steps.has_closure and self.fetched > 0 and not self.is_exhausted)
        return self.trained >= (1 if self.is_exhausted and self.fetched == 1 else 2)

    def events(self, model: CallId) -> Iterator[Event]:
        yield self._epoch(model)
        if self.division and self.length:
            yield Sharded(model, self.sites, self.division, self.length * self.batch_size)
        if any(draws := self.board.read()):
            yield Augmented(model, self.sites, tuple(self.indices[:MAX_DIGESTS]), draws, torch.initial_seed())

    def _epoch(self, model: CallId) -> Epoch:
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
            self.plan.shuffled or self.board.has_shuffled,
            self.plan.settings,
            self.plan.share,
            tuple(columns),
            self.seed,
            self.workers,
            tuple(len(sums.value[0]) if sums.value else 0 for sums in self.rows) if self.workers else (),
            self.unheard,
            self.in_order,
            is_only_begun=self.follows is not None,
            is_a_large_batch=self.is_a_large_batch,
        )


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
