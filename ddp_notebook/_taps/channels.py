"""Names process groups, and pairs of ranks, in a way that every rank arrives at by itself."""

import collections
import functools
import os

import torch.distributed as dist
from msgspec.structs import replace

from ddp_notebook._protocol.channels import CallId, Channel, runs_of

_generation = 0
_counts: collections.Counter[Channel] = collections.Counter()


def start_generation(number: int = 0) -> None:
    global _generation
    _generation = number or _generation + 1
    of_group.cache_clear()


def next_call_id(channel: Channel) -> CallId:
    number = _counts[channel] = _counts[channel] + 1
    return channel, number


def is_counted(channel: Channel) -> bool:
    return channel in _counts


@functools.lru_cache(maxsize=256)
def of_group(group: dist.ProcessGroup) -> tuple[Channel, tuple[int, ...]]:
    """The group's channel, and its members by their rank in it."""
    members = tuple(dist.get_process_group_ranks(group))
    name = None if group == dist.group.WORLD else group.group_name
    return Channel("group", runs_of(members), name, _generation), members


@functools.lru_cache(maxsize=4096)
def of_pair(group: Channel, ends: tuple[int, int], tag: int) -> Channel:
    return replace(group, kind="pair", runs=runs_of(ends), ends=ends, tag=tag)


def of_any_source(group: Channel) -> Channel:
    return replace(group, kind="any")


def of_models(group: dist.ProcessGroup) -> Channel:
    return replace(of_group(group)[0], kind="model")


def of_new_group(name: str, members: list[int]) -> Channel:
    return Channel("new_group", runs_of(members), name, _generation)


def of_mesh(members: tuple[int, ...]) -> CallId:
    """Stands for whatever these ranks of a mesh should agree on. No group of just them need exist."""
    return Channel("model", runs_of(members), "mesh", _generation), 0


def of_this_rank() -> CallId:
    """For what no other rank need agree on. There may be no process group."""
    return of_mesh((dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0)),))
