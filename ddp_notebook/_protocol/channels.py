"""Channels: the sequences of collectives that ranks must make in the same order."""

import functools
import itertools
from collections.abc import Iterable
from typing import Literal

import msgspec

# A group's collectives; messages between a pair with one tag; receives from any source; the making of a group; the
# DDP models of a group; and the ends of the functions that a script spawns.
Kind = Literal["group", "pair", "any", "new_group", "model", "spawned"]
Runs = tuple[tuple[int, int], ...]  # of ranks, each with its first and its last
MAX_RANKS = 1_000_000


class Channel(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    kind: Kind
    runs: Runs  # listing every member would make a large job's diagnosis quadratic
    group: str | None = None  # torch's name for it; None for the default group
    generation: int = 0  # the default group can be destroyed and made again, and torch then reuses its names
    ends: tuple[int, int] = (0, 0)  # a pair's source and destination
    tag: int = 0

    def __post_init__(self) -> None:
        ranks_in(self.runs)

    @property
    def members(self) -> tuple[int, ...]:
        return ranks_in(self.runs)


# A collective, named alike on every rank: its channel, and its place in that channel counting from 1.
CallId = tuple[Channel, int]


def runs_of(ranks: Iterable[int]) -> Runs:
    groups = itertools.groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0])
    return tuple((run[0][1], run[-1][1]) for run in (list(pairs) for _, pairs in groups))


@functools.lru_cache(maxsize=4096)
def ranks_in(runs: Runs) -> tuple[int, ...]:
    if not all(0 <= first <= last for first, last in runs) or not 0 < sum(b + 1 - a for a, b in runs) <= MAX_RANKS:
        raise ValueError("it is not a list of ranks")
    return tuple(rank for first, last in runs for rank in range(first, last + 1))
