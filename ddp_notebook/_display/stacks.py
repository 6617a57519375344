"""Where every thread is, with identical stacks merged and runs of library frames folded."""

import itertools
from collections.abc import Iterator

from ddp_notebook._code import sources
from ddp_notebook._display import trials
from ddp_notebook._display.blocks import Block, Section, Text, Verbatim
from ddp_notebook._display.wording import alike, clip, duration, span
from ddp_notebook._findings import Location, count
from ddp_notebook._results.trial import Stack, Trial

_MOST_STACKS = 12
_MOST_LINES = 40
_MOMENTS = {"asked": "", "raised": ", at its exception", "died": ", when it died", "last seen": ", as last seen"}


def section(trial: Trial) -> Section | None:
    threads = [(rank, stack) for rank in trial.ranks for stack in rank.stacks if stack.frames]
    if not threads:
        return None
    merged = list(alike(threads, lambda pair: (pair[1].thread == "main", pair[1].moment, pair[1].frames)).values())
    # Main threads first, and among those the odd ones out.
    merged.sort(key=lambda pairs: (pairs[0][1].thread != "main", len(pairs)))
    blocks: list[Block] = []
    for pairs in merged[:_MOST_STACKS]:
        names = list(dict.fromkeys(stack.thread for _, stack in pairs))
        thread = clip(names[0], 40) + (f" and {len(names) - 1:,} more" if names[1:] else "")
        title = trials.name(trial, (rank for rank, _ in pairs)) + ("" if names == ["main"] else f", {thread}")
        title += _when([stack for _, stack in pairs])
        lines = list(_lines(pairs[0][1].frames))
        if len(lines) > _MOST_LINES:
            lines = ["…", *lines[-_MOST_LINES:]]
        blocks.append(Verbatim(title, "\n".join(lines)))
    if len(merged) > _MOST_STACKS:
        blocks.append(Text(f"… and {count(len(merged) - _MOST_STACKS, 'other stack')}, in .ranks[i].stacks", "quiet"))
    for state, ranks in alike((rank for rank in trial.ranks if not rank.stacks), lambda rank: rank.state).items():
        blocks.append(Text(f"No stack from {trials.name(trial, ranks)} ({state})", "quiet"))
    is_attached = trial._is_from_outside and trial.outcome == "running"
    return Section("Stacks", blocks, open=trial.outcome in ("timed-out", "stopped") or is_attached)


def _when(stacks: list[Stack]) -> str:
    seconds = [stack.seconds for stack in stacks if stack.seconds is not None]
    return _MOMENTS[stacks[0].moment] + (f", {span(seconds, duration)} into the run" if any(seconds) else "")


def _lines(frames: tuple[Location, ...]) -> Iterator[str]:
    for is_users, run in itertools.groupby(frames, key=lambda frame: sources.is_users(frame.file)):
        together = list(run)
        for index, frame in enumerate(together):
            where = trials.place(frame) + (f", in {clip(frame.function, 60)}" if frame.function else "")
            if is_users:
                yield f"\x1b[1m{where}\x1b[0m" + (f"\n    {clip(frame.source, 160)}" if frame.source else "")
            elif index == 0 or index >= len(together) - 2 or len(together) == 4:
                yield f"\x1b[2m{where}\x1b[0m"
            elif index == 1:
                yield f"\x1b[2m… {len(together) - 3} library frames\x1b[0m"
