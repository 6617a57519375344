"""Pieces that the findings' texts share."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from ddp_notebook._diagnose.state.history import Asked
from ddp_notebook._findings import Location, name_ranks, spans
from ddp_notebook._protocol.channels import Channel

T = TypeVar("T", bound=Hashable)
_MAX_NAMES, _MAX_ROWS, _MAX_LOCATIONS = 6, 8, 8
_MAX_CELL = 70


def sides(by_rank: Mapping[int, T]) -> dict[T, list[int]]:
    """The ranks that share each value, smallest side first."""
    grouped: dict[T, list[int]] = {}
    for rank in sorted(by_rank):
        grouped.setdefault(by_rank[rank], []).append(rank)
    return dict(sorted(grouped.items(), key=lambda side: len(side[1])))


def odd_ranks(by_rank: Mapping[int, Hashable]) -> list[int]:
    """Those outside the largest side; all of them when no side is the largest."""
    groups = list(sides(by_rank).values())
    if len(groups) > 1 and len(groups[-1]) > len(groups[-2]):
        groups.pop()
    return sorted(rank for group in groups for rank in group)


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more


def table(by_rank: Mapping[int, tuple[str, ...]]) -> str:
    """A row for each set of like ranks, indented as a block."""
    grouped = list(sides(by_rank).items())
    rows = [(name_ranks(ranks), *cells) for cells, ranks in grouped[:_MAX_ROWS]]
    rows = [tuple(cell if len(cell) <= _MAX_CELL else cell[: _MAX_CELL - 3] + "..." for cell in row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width) for row in rows]
    if len(grouped) > _MAX_ROWS:
        lines.append(f"and {sum(len(ranks) for _, ranks in grouped[_MAX_ROWS:])} more ranks")
    return "\n".join(f"    {line.rstrip()}" for line in lines)


def line_cells(frames: Sequence[Location]) -> tuple[str, str]:
    """Where the innermost of `frames` is, and what it says. A long path loses its start, never the file or line."""
    if not frames:
        return "", ""
    place = str(frames[0])
    return place if len(place) <= _MAX_CELL else "..." + place[3 - _MAX_CELL :], frames[0].source


def at(frames: Sequence[Location]) -> str:
    return f" at {frames[0]}" if frames else ""


def quote(frames: Sequence[Location]) -> str:
    return f"\n    {frames[0].source}" if frames and frames[0].source else ""


def locations(stacks: Iterable[Sequence[Location]]) -> tuple[Location, ...]:
    """Every stack's innermost frame, then their callers, and so on."""
    distinct = list(dict.fromkeys(map(tuple, stacks)))[:_MAX_LOCATIONS]
    levels = (stack[depth] for depth in range(_MAX_LOCATIONS) for stack in distinct if depth < len(stack))
    return tuple(dict.fromkeys(levels))[:_MAX_LOCATIONS]


def subject(ranks: Sequence[int], singular: str, plural: str) -> str:
    """`rank 1 waits`, or `ranks 1-2 wait`."""
    return f"{name_ranks(ranks)} {singular if len(set(ranks)) == 1 else plural}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def how_to_pretend(asked: Asked) -> str:
    if not asked.live_nprocs:
        return 'To give it pretend GPUs, run the trial with --device pretend (device="pretend").'
    return (
        "These ranks cannot gain one, and keep their variables. Save what you need, start ranks with pretend GPUs, "
        f'and run your cells again: %ddp_start -n {asked.live_nprocs} --device pretend (device="pretend")'
    )


def pretend_after(looked: Sequence[Location], asked: Asked) -> str:
    return f"The code looked for a GPU{at(looked[::-1])}, and found none. {how_to_pretend(asked)}"


def group_name(channel: Channel) -> str:
    if channel.kind in ("pair", "any"):
        return "point to point"
    if channel.kind == "new_group":
        return "new groups"
    return "default" if channel.kind == "group" and channel.group is None else f"ranks {spans(channel.members)}"
