"""Channels: the sequences of collectives that ranks must make in the same order."""

import functools
import re
from dataclasses import dataclass
from typing import Literal, cast

from ddp_notebook._findings import spans
from ddp_notebook._json import Malformed, Textual

# A group's collectives; messages between a pair with one tag; receives from any source; the making of a group; the
# DDP models of a group; and the ends of the functions that a script spawns.
Kind = Literal["group", "pair", "any", "new_group", "model", "spawned"]

MAX_RANKS = 1_000_000
_TEXT = re.compile(
    r"(?:(?P<kind>any|model|pair) (?:(?P<source>\d+)>(?P<destination>\d+)#(?P<tag>-?\d+) )?)?"
    r"(?:(?:default|(?P<word>group|new_group) (?P<group>.*))\.(?P<generation>\d+)|spawned)@(?P<members>.*)"
)
_SPANS = re.compile(r"\d+(-\d+)?(, \d+(-\d+)?)*")


@dataclass(frozen=True, eq=False)
class Channel(Textual):
    kind: Kind
    members: tuple[int, ...]  # sorted
    group: str | None = None  # torch's name for it; None for the default group
    generation: int = 0  # the default group can be destroyed and made again, and torch then reuses its names
    ends: tuple[int, int] = (0, 0)  # a pair's source and destination
    tag: int = 0

    @functools.cached_property
    def text(self) -> str:
        group = f"{'default' if self.group is None else f'group {self.group}'}.{self.generation}"
        name = {
            "group": group,
            "pair": "pair {}>{}#{} {}".format(*self.ends, self.tag, group),
            "new_group": f"new_group {self.group}.{self.generation}",
            "spawned": "spawned",
        }.get(self.kind, f"{self.kind} {group}")
        return f"{name}@{spans(self.members)}"

    @classmethod
    @functools.lru_cache(maxsize=4096)
    def from_text(cls, text: str) -> "Channel":
        if not (parts := _TEXT.fullmatch(text)):
            raise Malformed("is not a channel")
        kind = parts["kind"] or parts["word"] or ("group" if parts["generation"] else "spawned")
        generation, source, destination, tag = (
            int(parts[name] or 0) for name in ("generation", "source", "destination", "tag")
        )
        return cls(
            cast(Kind, kind), read_spans(parts["members"]), parts["group"], generation, (source, destination), tag
        )

    # By its text, whose hash is kept: going through the members would make a large job's diagnosis quadratic.
    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Channel) and self.text == other.text


# A collective, named alike on every rank: its channel, and its place in that channel counting from 1.
Meeting = tuple[Channel, int]


def read_spans(text: str) -> tuple[int, ...]:
    """The ranks that `spans` wrote."""
    runs = [run.partition("-") for run in text.split(", ")] if _SPANS.fullmatch(text) else []
    ranges = [range(int(first), min(int(last or first), MAX_RANKS) + 1) for first, _, last in runs]
    if not 0 < sum(map(len, ranges)) <= MAX_RANKS:
        raise Malformed("is not a list of ranks")
    return tuple(rank for each in ranges for rank in each)
