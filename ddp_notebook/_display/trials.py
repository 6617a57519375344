"""A trial as blocks: its verdict, its findings, and a row for each group of like ranks."""

import re
import signal
from collections.abc import Callable, Iterable, Sequence

from ddp_notebook._display import files, life, screen
from ddp_notebook._display.blocks import Block, Findings, Headline, Section, Table, Text, Tone, Verbatim
from ddp_notebook._display.wording import alike, clip, duration, size, span
from ddp_notebook._findings import Location, count, spans
from ddp_notebook._results.trial import Rank, RankState, Trial

FEW_RANKS = 8  # up to here, every rank has a row and a tab of its own
_MOST_ROWS = 16
_LIBRARY_FOLDER = re.compile(r".*[/\\](?:(?:site|dist)-packages|python3\.\d+)[/\\]")
_STATE_TONES: dict[RankState, Tone] = {
    "failed": "bad",
    "killed": "bad",
    "lost": "bad",
    "debugging": "warn",
    "waiting": "warn",
    "stopped": "warn",
    "starting": "busy",
    "running": "busy",
    "finished": "good",
    "unknown": "quiet",
}
_OUTCOMES = {
    "running": "has been running for",
    "finished": "finished in",
    "failed": "failed after",
    "deadlocked": "deadlocked after",
    "timed-out": "timed out after",
    "stopped": "was stopped after",
}


def noun(trial: Trial) -> str:
    return "replica" if trial.strategy == "dp" else "rank"


def name(trial: Trial, ranks: Iterable[Rank]) -> str:
    """`rank 2`, `replicas 0-1`, or `ranks 0-510, 512-1023`."""
    numbers = {rank.rank for rank in ranks}
    return f"{noun(trial)}{'' if len(numbers) == 1 else 's'} {_numbers(numbers)}"


def _numbers(numbers: set[int]) -> str:
    runs = spans(numbers).split(", ")
    return ", ".join(runs) if len(runs) <= 6 else f"{', '.join(runs[:4])} … {runs[-1]} ({len(numbers):,} in all)"


def place(location: Location) -> str:
    """A location without the folders that lead to a library or to the notebook's own."""
    file = files.short(_LIBRARY_FOLDER.sub("", location.file))
    return f"{clip(file, 100)}, line {location.line}"


def headline(trial: Trial) -> Headline:
    text = clip(trial.target, 80)
    if trial._is_from_outside:
        text += (
            f", {count(len(trial.ranks), 'rank')}" * bool(trial.ranks) + f": {count(len(trial.findings), 'finding')}"
        )
        return Headline(text, "bad" if any(each.severity == "error" for each in trial.findings) else "warn")
    if trial.ranks:
        where = "one device" if trial.strategy == "single" else count(len(trial.ranks), noun(trial))
        verb, preposition = _OUTCOMES[trial.outcome].rsplit(" ", 1)
        text += f" on {where} {verb}" + f" {preposition} {duration(trial.seconds)}" * bool(trial.seconds)
        text += _steps(trial)
    else:
        text += " is starting" if trial.outcome == "running" else " did not start"
    if trial.outcome == "running":
        return Headline(text, "busy")
    if trial.findings:
        text += f": {count(len(trial.findings), 'finding')}"
    elif trial.ok:
        text += f": {_all_clear(trial)}"
    if trial.ok:
        return Headline(text, "warn" if trial.findings or trial.unwatched else "good")
    return Headline(text, "warn" if trial.outcome == "stopped" else "bad")


def _steps(trial: Trial) -> str:
    most = max((rank.steps_taken for rank in trial.ranks if rank.steps_taken is not None), default=None)
    if most is None or (trial.outcome == "running" and not most):
        return ""
    is_uneven = most != trial.steps and trial.outcome == "finished"
    return f" ({trial.steps:,} to {count(most, 'step')})" if is_uneven else f" ({count(trial.steps, 'step')})"


def _all_clear(trial: Trial) -> str:
    if all(rank.steps_taken == 0 for rank in trial.ranks):
        return "nothing failed, and nothing was trained"
    return "no finding, but not all was watched" if trial.unwatched else "nothing found wrong"


def summary(trial: Trial) -> list[Block]:
    return [headline(trial), Text(setting(trial), "quiet"), Findings(trial.findings), *details(trial)]


def setting(trial: Trial) -> str:
    """The seed is shown where there is something to repeat."""
    is_worth_repeating = trial.findings and trial.ranks and trial.seed is not None
    return f"{trial.placement}; --seed {trial.seed} repeats this start" if is_worth_repeating else trial.placement


def details(trial: Trial) -> list[Block]:
    return [
        *(_rank_table(trial) if trial.ranks else ()),
        *life.blocks(trial),
        *(Text(f"Not watched: {gap}", "warn") for gap in trial.unwatched),
        *(Text(line, "warn") for note in trial._to_do for line in note.splitlines()),
        *(Text(note, "quiet") for note in trial.notes if note not in (*trial.unwatched, *trial._to_do)),
        *files.blocks(trial.files),
    ]


def log_endings(trial: Trial) -> list[Block]:
    height, most = (15, FEW_RANKS) if len(trial.ranks) <= FEW_RANKS else (8, 4)
    groups = alike(_by_urgency(trial.ranks), lambda rank: screen.ending(rank.log, height))
    groups.pop("", None)
    shown = sorted(list(groups.items())[:most], key=lambda group: min(rank.rank for rank in group[1]))
    blocks: list[Block] = []
    for ending, ranks in shown:
        file = f" (all of it is in {ranks[0].log_file})" if ranks[0].log_file and len(ranks) == 1 else ""
        blocks.append(Verbatim(f"Log of {name(trial, ranks)}{file}", ending))
    if len(groups) > len(shown):
        blocks.append(Text(f"… and {count(len(groups) - len(shown), 'other log')}, in .ranks[i].log", "quiet"))
    return blocks


def _by_urgency(ranks: Iterable[Rank]) -> list[Rank]:
    """Ranks in trouble first."""
    return sorted(ranks, key=lambda rank: _STATE_TONES[rank.state] != "bad")


def _rank_table(trial: Trial) -> list[Block]:
    groups = _like_ranks(trial.ranks)
    # The odd ones out are what the user is looking for, so they are the last to be left out.
    shown = sorted(groups, key=lambda ranks: (_STATE_TONES[ranks[0].state] != "bad", len(ranks)))[:_MOST_ROWS]
    nodes = {node: index for index, node in enumerate(alike(trial.ranks, lambda rank: rank.node))}
    shown.sort(key=lambda ranks: (nodes[ranks[0].node], ranks[0].rank))
    columns: dict[str, Callable[[list[Rank]], Text]] = {
        "node": lambda ranks: Text(_either((rank.node for rank in ranks), "node")),
        noun(trial): lambda ranks: Text(_numbers({rank.rank for rank in ranks})),
        "state": lambda ranks: Text(_state(ranks[0]), _STATE_TONES[ranks[0].state]),
        "device": lambda ranks: Text(_either((rank.device for rank in ranks), "device")),
        "time": lambda ranks: Text(span([rank.seconds for rank in ranks], duration)),
        "memory": lambda ranks: Text(span([rank.memory for rank in ranks], size)),
        "GPU memory": lambda ranks: Text(span([rank.gpu_memory for rank in ranks], size)),
        "line": lambda ranks: _line(ranks[0]),
        "value": lambda ranks: Text(_either((_value(rank) for rank in ranks), "value"), code=True),
    }
    blocks: list[Block] = [Table.of_columns({title: list(map(cell, shown)) for title, cell in columns.items()})]
    if others := len(trial.ranks) - sum(map(len, shown)):
        blocks.append(Text(f"… and {count(others, 'other ' + noun(trial))}, in .ranks", "quiet"))
    return blocks


def _like_ranks(ranks: Sequence[Rank]) -> list[list[Rank]]:
    if len(ranks) <= FEW_RANKS:
        return [[rank] for rank in ranks]
    by_node = alike(ranks, lambda rank: (rank.node, _state(rank), _line(rank)))
    if len(by_node) <= _MOST_ROWS:
        return list(by_node.values())
    return list(alike(ranks, lambda rank: (_state(rank), _line(rank))).values())


def _state(rank: Rank) -> str:
    if rank.state == "killed" and rank.exit_code is not None and rank.exit_code < 0:
        known = -rank.exit_code in set(signal.Signals)
        return f"killed by {signal.Signals(-rank.exit_code).name if known else f'signal {-rank.exit_code}'}"
    return f"exited with {rank.exit_code}" if rank.state == "killed" and rank.exit_code is not None else rank.state


def _line(rank: Rank) -> Text:
    if rank.state == "finished":
        return Text("")
    if rank.location is None:
        return Text(clip(rank.activity, 120))
    if rank.activity:
        return Text(clip(rank.activity, 120), detail=f"{place(rank.location)}  {clip(rank.location.source, 60)}")
    return Text(place(rank.location), detail=clip(rank.location.source, 70))


def _value(rank: Rank) -> str:
    return "" if rank.value_summary == "None" else clip(rank.value_summary, 70)


def _either(words: Iterable[str], what: str) -> str:
    distinct = list(dict.fromkeys(words))
    return clip(distinct[0], 70) if len(distinct) == 1 else count(len(distinct), what)


def profiles(trial: Trial) -> Section | None:
    profiled = [rank for rank in trial.ranks if rank.profile]
    blocks: list[Block] = [Verbatim(name(trial, [rank]), rank.profile.rstrip()) for rank in profiled[:FEW_RANKS]]
    if len(profiled) > FEW_RANKS:
        blocks.append(Text(f"… and {count(len(profiled) - FEW_RANKS, 'other')}, in .ranks[i].profile", "quiet"))
    if any(rank.trace for rank in profiled):
        blocks.append(Text('.save_trace("trace.json") writes a trace that Perfetto opens.', "quiet"))
    return Section("Profile", blocks, open=True) if profiled else None
