"""Compares the ranks' digests of their weights as they arrive, and keeps only where they first came apart."""

from collections.abc import Mapping
from dataclasses import dataclass

from ddp_notebook._protocol import channels
from ddp_notebook._protocol.channels import Meeting
from ddp_notebook._protocol.events import Tracked, Weights

_MAX_PENDING = 4096


@dataclass(frozen=True)
class Drift:
    tracked: Tracked
    weights: Mapping[int, Weights]  # by rank
    names: tuple[str, ...]

    @property
    def some(self) -> Weights:
        return next(iter(self.weights.values()))

    @property
    def has_different_settings(self) -> bool:
        return len({weights.settings for weights in self.weights.values()}) > 1


class Replicas:
    def __init__(self) -> None:
        self.drifts: dict[Meeting, Drift] = {}
        self._tracked: dict[tuple[Meeting, str], Tracked] = {}
        self._pending: dict[tuple[Meeting, str, int], dict[int, Weights]] = {}
        self._resynced: set[Meeting] = set()

    def add(self, rank: int, event: Tracked | Weights) -> None:
        if isinstance(event, Tracked):
            self._tracked[event.model, event.stream] = event
            return
        key = event.model, event.stream, event.number
        by_rank = self._pending.setdefault(key, {})
        by_rank[rank] = event
        if len(by_rank) == len(channels.members(event.model[0])):
            del self._pending[key]
            if tracked := self._tracked.get((event.model, event.stream)):
                self._compare(tracked, by_rank)
        elif len(self._pending) > _MAX_PENDING:
            del self._pending[next(iter(self._pending))]

    def _compare(self, tracked: Tracked, by_rank: Mapping[int, Weights]) -> None:
        some, model = next(iter(by_rank.values())), tracked.model
        columns = zip(*{weights.digests for weights in by_rank.values()}, strict=False)
        names = tuple(name for name, column in zip(tracked.names, columns, strict=False) if len(set(column)) > 1)
        earlier = self.drifts.get(model)
        if earlier is None:
            drift = Drift(tracked, by_rank, names)
            # After training, one rank may rightly load or convert its weights; so the end only clears.
            if names and some.moment != "end" and (model not in self._resynced or drift.has_different_settings):
                self.drifts[model] = drift
        elif self._has_healed(earlier, tracked, names, some):
            # The user brings the replicas together themselves, as local SGD does.
            del self.drifts[model]
            self._resynced.add(model)

    @staticmethod
    def _has_healed(drift: Drift, tracked: Tracked, differing: tuple[str, ...], now: Weights) -> bool:
        # A layer that was replaced after wrapping has the names of the one that DDP still holds.
        namesakes = set(drift.tracked.outside) - set(tracked.outside)
        equal = set(tracked.names) - set(differing) - namesakes
        sees_as_much = now.whole or not drift.some.whole
        return sees_as_much and equal.issuperset(drift.names) and not drift.has_different_settings
