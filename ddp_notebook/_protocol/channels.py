"""Channels: the sequences of collectives that ranks must make in the same order."""

import functools

# A collective, named alike on every rank: its channel, and its place in that channel counting from 1.
Meeting = tuple[str, int]


def channel(kind: str, members: str) -> str:
    """Names a sequence of collectives that `members` (as `spans` writes them) must make in the same order."""
    return f"{kind}@{members}"


@functools.lru_cache(maxsize=4096)
def members(channel: str) -> tuple[int, ...]:
    runs = [run.partition("-") for run in channel.rpartition("@")[2].split(",")]
    return tuple(rank for first, _, last in runs for rank in range(int(first), int(last or first) + 1))
