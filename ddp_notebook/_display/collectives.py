"""The ranks' last collectives side by side, with the place where they part."""

from ddp_notebook._display import trials
from ddp_notebook._display.blocks import Block, Section, Table, Text
from ddp_notebook._display.wording import alike, clip
from ddp_notebook._findings import count
from ddp_notebook._results.trial import Collective, Rank, Trial

_MOST_COLUMNS = 4
_MOST_GROUPS = 6
_ROWS = 5


def section(trial: Trial) -> Section | None:
    groups = alike(((each, rank) for rank in trial.ranks for each in rank.collectives), lambda pair: pair[0].group)
    if not groups:
        return None
    mismatched = {group for group, pairs in groups.items() if any(each.parted for each, _ in pairs)}
    blocks: list[Block] = []
    for group in sorted(groups, key=lambda group: group not in mismatched)[:_MOST_GROUPS]:
        members = trial.ranks if group == "default" else {rank.rank: rank for _, rank in groups[group]}.values()
        blocks += _side_by_side(trial, group, list(members))
    if len(groups) > _MOST_GROUPS:
        blocks.append(Text(f"… and {count(len(groups) - _MOST_GROUPS, 'other group')}", "quiet"))
    return Section("Collectives", blocks, open=bool(mismatched))


def _side_by_side(trial: Trial, group: str, members: list[Rank]) -> list[Block]:
    calls = {rank.rank: {each.number: each for each in rank.collectives if each.group == group} for rank in members}
    numbers = sorted({number for made in calls.values() for number in made})
    mismatches = [number for made in calls.values() for number, each in made.items() if each.parted]
    end = numbers.index(min(mismatches)) + 2 if mismatches else len(numbers)
    numbers = numbers[:end][-_ROWS:]

    sides = list(alike(members, lambda rank: tuple(calls[rank.rank].get(number) for number in numbers)).values())
    # The largest side is the norm, and the smallest ones are the odd ranks out.
    sides.sort(key=len)
    shown = sorted(sides[:-1][: _MOST_COLUMNS - 1] + sides[-1:], key=lambda ranks: ranks[0].rank)
    rows = []
    for number in numbers:
        first = bool(mismatches) and number == min(mismatches)
        label = Text(str(number), "bad", "first difference") if first else Text(str(number), "quiet")
        rows.append([label, *(_cell(calls[ranks[0].rank], number) for ranks in shown)])
    head = [group if group == "point to point" else f"group: {group}", *(trials.name(trial, ranks) for ranks in shown)]
    blocks: list[Block] = [Table(head, rows, [row for row, number in enumerate(numbers) if number in mismatches])]
    if others := len(members) - sum(map(len, shown)):
        blocks.append(Text(f"… and {count(others, 'other rank')}, in .ranks[i].collectives", "quiet"))
    return blocks


def _cell(calls: dict[int, Collective], number: int) -> Text:
    if number not in calls:
        return Text("not reached" if number > max(calls, default=-1) else "…", "quiet")
    call = calls[number]
    where = trials.place(call.location) if call.location else ""
    if call.parted and call.location:
        where += f"  {clip(call.location.source, 36)}"
    return Text(clip(f"{call.operation} {call.tensors}", 60), detail=where, code=True)
