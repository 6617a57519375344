"""A running trial outside a notebook: each line of output, prefixed by its rank."""

import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ddp_notebook._display import notebook, plain, trials
from ddp_notebook._display.screen import WIDEST_LINE, Screen
from ddp_notebook._display.wording import ESCAPE_CODE, alike, printable
from ddp_notebook._findings import name_ranks
from ddp_notebook._results.live import Output, Request
from ddp_notebook._results.trial import Trial

_FIRST_GLIMPSE = 0.3  # seconds until an unfinished line, such as a progress bar, is printed
_LATER_GLIMPSES = 5.0
_LONG_WAIT = 5.0


@dataclass
class _Unfinished:
    screen: Screen = field(default_factory=lambda: Screen(1))
    due: float = field(default_factory=lambda: time.monotonic() + _FIRST_GLIMPSE)
    printed: str = ""

    def news(self) -> list[str]:
        now = "".join(str(line) for line in self.screen.lines)
        changed, self.printed = now.strip() and now != self.printed, now
        return [now] if changed else []


class TerminalView:
    def __init__(self) -> None:
        self._unfinished: dict[int, _Unfinished] = {}
        self._noun = "rank"
        self._waits: dict[int, tuple[str, float]] = {}

    def update(self, snapshot: Trial, output: Sequence[Output]) -> None:
        self._noun = trials.noun(snapshot)
        for piece in output:
            *whole, rest = piece.text.split("\n")
            self._print(piece.rank, [shown for line in whole for shown in self._finish(piece.rank, line)])
            if rest:
                self._unfinished.setdefault(piece.rank, _Unfinished()).screen.write(rest)
        for rank, line in self._unfinished.items():
            if time.monotonic() >= line.due:
                line.due = time.monotonic() + _LATER_GLIMPSES
                self._print(rank, line.news())
        self._mention_long_waits(snapshot)

    def requests(self) -> Sequence[Request]:
        return ()

    def close(self, result: Trial | None) -> None:
        for rank, line in self._unfinished.items():
            self._print(rank, line.news())
        is_in_a_test = "_pytest" in sys.modules and "PYTEST_CURRENT_TEST" in os.environ
        if (
            result is not None
            and not (is_in_a_test and result.ok and not result.findings)
            and notebook.first_showing(result)
        ):
            plain.write(plain.render(trials.summary(result)) + "\n")

    def _finish(self, rank: int, text: str) -> list[str]:
        if rank not in self._unfinished and len(text) <= WIDEST_LINE and text.isprintable():
            return [text]
        line = self._unfinished.pop(rank, None) or _Unfinished()
        line.screen.write(text)
        return line.news()

    def _print(self, rank: int, lines: list[str]) -> None:
        if lines:
            prefix = f"[{self._noun} {rank}] "
            text = prefix + f"\n{prefix}".join(lines) + "\n"
            if "\x1b" in text:
                text = text.replace("\n", "\x1b[0m\n") if sys.stdout.isatty() else ESCAPE_CODE.sub("", text)
            plain.write(text)

    def _mention_long_waits(self, snapshot: Trial) -> None:
        now, before = time.monotonic(), self._waits
        self._waits = {}
        for rank in snapshot.ranks:
            if rank.state == "waiting" and rank.activity:
                activity, since = before.get(rank.rank, ("", now))
                self._waits[rank.rank] = (rank.activity, since if activity == rank.activity else now)
        due = [rank for rank, (_, since) in self._waits.items() if now - since >= _LONG_WAIT]
        for activity, ranks in alike(due, lambda rank: self._waits[rank][0]).items():
            plain.write(printable(f"({name_ranks(ranks)}: {activity})\n"))
            self._waits.update(dict.fromkeys(ranks, (activity, float("inf"))))
