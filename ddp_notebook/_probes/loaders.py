"""Reports the start of each pass over a DataLoader that feeds training."""

import collections
import weakref
from typing import Any

import torch

from ddp_notebook._code import frames
from ddp_notebook._parallelisms import training
from ddp_notebook._parallelisms.base import Model
from ddp_notebook._probes import backlog, digests, shards
from ddp_notebook._probes.augmenting import Augmenting
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.epochs import MAX_DIGESTS, MAX_INDICES, LoaderPass
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Idle
from ddp_notebook._stacks import threads
from ddp_notebook._taps import calls, listeners
from ddp_notebook._taps.batches import Iteration, batches
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_MAX_PASSES = 4  # reported for each line that iterates, and each model
_MAX_OPEN = 8


def _is_number(index: object) -> bool:
    """A data set may also be indexed by names, slices or arrays."""
    return hasattr(index, "__index__") and not getattr(index, "ndim", 0)


class Loaders(Listener):
    name = "data"

    def __init__(self) -> None:
        self._boards = listeners.the(Augmenting).boards
        self._has_told_of_an_empty_one = False
        self._made_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Iteration, LoaderPass] = weakref.WeakKeyDictionary()
        self._counts: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()
        self.started = 0  # passes
        self.evaluated: LoaderPass | None = None  # it has given its last batch, and nothing was trained since it began
        self._open: list[LoaderPass] = []
        self._fetched: list[LoaderPass] = []  # since the last backward pass
        self._trained_at: dict[int, LoaderPass] = {}  # by its site, under `steps`
        self._feeding: list[LoaderPass] = []
        self._reported: collections.Counter[tuple[int, CallId]] = collections.Counter()

    @training.fed.hear
    def _on_model(self, model: Model, module: torch.nn.Module, inputs: object) -> None:
        for passing in self._current():
            if len(passing.fed) < MAX_DIGESTS:
                passing.fed.append(digests.of_batch(inputs))

    @training.reached.hear
    def _on_backward(self, model: Model) -> None:
        self._feeding, self._fetched, self.evaluated = self._current(), [], None
        for passing in self._feeding:
            if passing.model is None or len(passing.model[0].members) == 1:  # with no wrapper, it is known only later
                passing.model = model.data
            passing.trained += 1
            if steps.limit is not None and steps.count < steps.limit:
                self._trained_at[passing.site] = passing
            if passing.is_full() and passing.trained >= MAX_DIGESTS:
                self._close(passing)

    @run.ended.hear
    def _on_end(self, failed: bool) -> None:
        for passing in list(self._open):
            self._close(passing)

    @run.cell_began.hear
    def _begin_again(self) -> None:
        self._reported.clear()

    def _current(self) -> list[LoaderPass]:
        """The passes that the batch in hand came from: the last one fetched from, and those zipped with it."""
        if not self._fetched:
            return [passing for passing in self._feeding if passing.trained < passing.fetched]  # fetched ahead
        last = self._fetched[-1]
        return [passing for passing in self._fetched if passing.site == last.site]

    def _close(self, passing: LoaderPass) -> None:
        if passing in self._open:
            self._open.remove(passing)
            model = passing.model
            if model and passing.has_trained() and self._reported[passing.site, model] < _MAX_PASSES:
                self._reported[passing.site, model] += 1
                readings: list[Reading[Any]] = [*passing.batches, *passing.fed, *passing.rows]
                backlog.after(readings, self, lambda: list(map(outbox.post, passing.events(model))))

    @calls.loader_built.hear
    def _remember(self, _: None, made: Any, *arguments: object) -> None:
        self._made_at[made] = threads.site()

    @batches.began.hear
    def _begin(self, iteration: Iteration, loader: Any) -> None:
        passing = self._passes[iteration] = LoaderPass(loader, self._made_at)
        self._boards[iteration] = passing.board
        self.started, self.evaluated = self.started + 1, None
        if loader.persistent_workers:
            # What goes up by one with each pass is the data set's epoch.
            before, now = self._counts.get(loader, {}), shards.counts(loader.dataset)
            passing.unheard = next((name for name, count in now.items() if before.get(name) == count - 1), "")
            self._counts[loader] = now
        if steps.limit is not None and steps.count >= steps.limit and torch.is_grad_enabled():
            passing.follows = self._trained_at.get(passing.site)
            passing.model = passing.follows.model if passing.follows else None
        over = [old for old in self._open if old.site == passing.site and old.trained and old.is_exhausted]
        idle = [old for old in self._open if not old.trained] or self._open
        for old in over or idle[: len(self._open) >= _MAX_OPEN]:
            self._close(old)
        self._open.append(passing)

    @batches.ordered.hear
    def _on_indices(self, iteration: Iteration, indices: Any) -> None:
        passing = self._passes.get(iteration)
        if passing is None or passing not in self._open or len(passing.indices) >= MAX_INDICES:
            return
        listed = indices if isinstance(indices, list) else [indices]
        if set(map(type, listed)) == {int} or all(map(_is_number, listed)):
            passing.ordered.append(list(map(passing.plan.resolve, listed)))

    @batches.ran_out.hear
    def _on_running_out(self, iteration: Iteration) -> None:
        if (passing := self._passes.get(iteration)) is None:
            return
        passing.is_exhausted = True
        if passing.fetched and not passing.trained:
            self.evaluated = passing
        # Nothing was trained on it, so it was validation, and what comes next is not its doing.
        self._fetched = [other for other in self._fetched if other is not passing or passing.trained]
        if not passing.fetched and passing in self._open and not self._has_told_of_an_empty_one:
            self._has_told_of_an_empty_one = True
            fix = "Check the data set's length on each rank, and drop_last with the batch size."
            outbox.post(Idle("loader", "A DataLoader gave no batch.", fix, frames.users()))

    @batches.fetched.hear
    def _on_batch(self, iteration: Iteration, batch: object) -> None:
        if (passing := self._passes.get(iteration)) is None:
            return
        if torch.is_grad_enabled():
            self._fetched = [*(other for other in self._fetched[-_MAX_OPEN:] if other is not passing), passing]
        if passing in self._open:
            passing.add(batch, has_skipped=iteration.is_cut)
            if (passing.fetched == passing.length or iteration.is_cut) and not passing.trained:
                passing.samples = iteration.samples if iteration.is_cut else passing.samples
                self.evaluated = passing
