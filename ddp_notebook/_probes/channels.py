"""Names process groups, and pairs of ranks, in a way that every rank arrives at by itself."""

import collections
import functools

import torch.distributed as dist

from ddp_notebook._findings import spans
from ddp_notebook._protocol import channels

_generation = 0  # the default group can be destroyed and made again, and torch then reuses its names
_counts: collections.Counter[str] = collections.Counter()


def start_generation() -> None:
    global _generation
    _generation += 1
    of_group.cache_clear()


def next_meeting(channel: str) -> channels.Meeting:
    _counts[channel] += 1
    return channel, _counts[channel]


def is_counted(channel: str) -> bool:
    return channel in _counts


@functools.lru_cache(maxsize=256)
def of_group(group: dist.ProcessGroup) -> tuple[str, tuple[int, ...]]:
    """The group's channel, and its members by their rank in it."""
    members = tuple(dist.get_process_group_ranks(group))
    name = "default" if group == dist.group.WORLD else f"group {group.group_name}"
    return channels.channel(f"{name}.{_generation}", spans(members)), members


def of_pair(channel: str, ends: tuple[int, int], tag: int) -> str:
    source, destination = ends
    return channels.channel(
        f"pair {source}>{destination}#{tag} {channel.partition('@')[0]}", spans({source, destination})
    )


def of_any_source(channel: str) -> str:
    return f"any {channel}"


def of_new_group(name: str, members: list[int]) -> str:
    return channels.channel(f"new_group {name}.{_generation}", spans(members))
