"""Adds to the finding of an exception the tensors on its line, beside the other ranks' where those differ."""

import dataclasses
import re

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.events import Held

_MOST_ROWS, _MOST_SIDES = 12, 3


def added_to(finding: Finding, history: History) -> Finding:
    """The innermost line that has any is shown whole. Of the lines that led to it, only what differs is."""
    if not finding.traceback or not finding.ranks or not history.ranks[finding.ranks[0]].failure:
        return finding
    rank = finding.ranks[0]
    own = [held for held in history.ranks[rank].tensors if held.is_on_the_line]
    rows = []
    for held in own:
        others = _of_the_others(history, held, rank)
        if others or held.place == own[0].place:
            where = "" if held.place == own[0].place else f" (line {held.place.line})"
            rows.append((held.name + where, held.description, others))
    if not rows:
        return finding
    rows = rows[:_MOST_ROWS]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    table = "\n".join(f"    {a.ljust(widths[0])}   {b.ljust(widths[1])}   {c}".rstrip() for a, b, c in rows)
    line = "that line" if (own[0].place,) == finding.locations[:1] else own[0].place
    return dataclasses.replace(finding, message=f"{finding.message}\nThe tensors at {line}, on rank {rank}:\n{table}")


def _of_the_others(history: History, held: Held, rank: int) -> str:
    key, theirs = (held.place.file, held.place.function, held.name), {}
    for peer, record in enumerate(history.ranks):
        for each in record.tensors:
            if (each.place.file, each.place.function, each.name) == key:
                if _as_seen(each, record.device) != _as_seen(held, history.ranks[rank].device):
                    theirs[peer] = each.description
                break
    sides = list(wording.sides(theirs).items())[-_MOST_SIDES:]
    return "; ".join(f"{name_ranks(ranks)}: {description}" for description, ranks in sides)


def _as_seen(held: Held, device: str) -> str:
    """That each rank has its own GPU is no difference."""
    return re.sub(rf" on {re.escape(device)}\b", "", held.description)
