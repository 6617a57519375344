"""Brings together what each of some ranks reports of one moment."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from ddp_notebook._protocol.channels import CallId

T = TypeVar("T")
_MAX_PENDING = 4096


class Matching(Generic[T]):
    def __init__(self) -> None:
        self._pending: dict[tuple[CallId, Hashable], dict[int, T]] = {}

    def add(self, among: CallId, moment: Hashable, rank: int, report: T) -> dict[int, T]:
        """All of the reports, by rank, if this was the last. Otherwise none."""
        by_rank = self._pending.setdefault((among, moment), {})
        by_rank[rank] = report
        if len(by_rank) == len(among[0].members):
            return self._pending.pop((among, moment))
        if len(self._pending) > _MAX_PENDING:
            del self._pending[next(iter(self._pending))]
        return {}
