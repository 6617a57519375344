"""A running trial in a notebook. The kernel sends bounded snapshots; tabs and the filter live in the browser."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import traitlets

from ddp_notebook._display import colours, markup, notebook, outlines, plain, trials
from ddp_notebook._display.blocks import Block, Headline
from ddp_notebook._display.screen import Screen
from ddp_notebook._display.widget import Widget
from ddp_notebook._display.wording import clip, printable
from ddp_notebook._internals.ipykernel_shell import Tap
from ddp_notebook._results.live import Output, Request
from ddp_notebook._results.trial import Trial

_LINES_PER_RANK = 1000
_LINES = 4000  # of all ranks together
_CHARACTERS = 200_000
_CHARACTERS_A_SECOND = 800_000
_PANELS_PERIOD = 2.0  # seconds, while the ranks just get on with their work; drawing takes a core from them
_coloured = functools.lru_cache(_LINES)(colours.to_html)


class TrialWidget(Widget):
    summary: Any = traitlets.List().tag(sync=True)  # HTML, block by block, so that only what changed is redrawn
    panels: Any = traitlets.List().tag(sync=True)  # title, HTML, and whether it asks for attention
    ranks: Any = traitlets.List().tag(sync=True)  # number, name and node
    lines: Any = traitlets.List().tag(sync=True)  # rank and HTML, in order of time
    unseen: Any = traitlets.List().tag(sync=True)  # rank, and how many earlier lines it has
    running = traitlets.Bool(True).tag(sync=True)
    listening = traitlets.Bool(True).tag(sync=True)


class WidgetView:
    def __init__(self, title: str) -> None:
        self._title = clip(title, 80)
        self._screens: dict[int, Screen] = {}
        self._clock = itertools.count()
        self._requests: collections.deque[Request] = collections.deque()
        self._log_changed = False
        self._log_due = self._summary_due = self._panels_due = 0.0
        self._drawn: Trial | None = None
        self._widget = TrialWidget("trial.js", summary=_parts([Headline(f"Starting {self._title}", "busy")]))
        self._logs: dict[int, Callable[[], bytes]] = {}
        self._twin: dict[str, str] = {}
        self._wishes: collections.deque[object] = collections.deque()
        self._granted: set[str] = set()  # a message that is overheard is also delivered, later
        self._widget.on_msg(lambda _, content, buffers: self._grant(content))
        self._tap = Tap(notebook.kernel(), self._widget.model_id, self._hear)
        self._widget.listening = self._tap.works
        self._widget.show()

    def update(self, snapshot: Trial, output: Sequence[Output]) -> None:
        height = max(3, min(_LINES_PER_RANK, _LINES // max(1, len(snapshot.ranks))))
        for rank, pieces in itertools.groupby(output, key=lambda piece: piece.rank):
            if rank not in self._screens:
                self._screens[rank] = Screen(height, self._clock)
            self._screens[rank].write("".join(piece.text for piece in pieces))
            self._log_changed = True
        self._logs |= {piece.rank: piece.whole for piece in output}
        if any(rank.state == "debugging" for rank in snapshot.ranks):
            self._log_due = self._summary_due = 0.0  # No update comes while pdb waits at its prompt.
        with self._widget.hold_sync():
            if self._log_changed and time.monotonic() >= self._log_due:
                self._draw_log()
            if snapshot is not self._drawn and time.monotonic() >= self._summary_due:
                self._draw_summary(snapshot)

    def requests(self) -> Sequence[Request]:
        self._tap.poll()
        while self._wishes:
            self._grant(self._wishes.popleft())
        return [self._requests.popleft() for _ in range(len(self._requests))]

    def close(self, result: Trial | None) -> None:
        self._tap.close()
        if result is not None:
            blocks = outlines.outline(result)
            self._twin = {"text/plain": plain.render(blocks), "text/html": markup.page(self._widget.twin_html(blocks))}
        with self._widget.hold_sync():
            self._widget.running = False
            self._draw_log()
            if result is None:
                self._widget.summary = _parts([Headline(f"{self._title} did not run to its end", "warn")])
                return
            self._draw_summary(result)
        notebook.first_showing(result)
        notebook.publish_bundle(self._twin)
        self._screens, self._drawn = {}, None  # the widget keeps this view, which must not keep the ranks' values

    def _hear(self, content: object) -> None:
        match content:
            case {"do": "stop"}:
                self._requests.append("stop")
            case {"do": "stacks"}:
                self._requests.append("stacks")
            case _:
                self._wishes.append(content)

    def _grant(self, content: object) -> None:
        match content:
            case {"do": "log", "rank": int() | None as only, "id": str(wish)} if wish not in self._granted:
                self._granted.add(wish)
                logs = {rank: whole() for rank, whole in sorted(self._logs.items()) if only in (None, rank)}
                titled = (f"==> rank {rank} <==\n".encode() + log + b"\n" for rank, log in logs.items())
                self._widget.send({"id": wish}, [b"".join(titled if only is None else logs.values())])
            case {"do": "twin"} if self._twin:
                self._widget.send({"twin": self._twin})

    def _draw_summary(self, trial: Trial) -> None:
        start = time.monotonic()
        self._widget.summary = _parts(trials.summary(trial))
        if self._drawn is None or start >= self._panels_due or _standing(trial) != _standing(self._drawn):
            panels = outlines.panels(trial)
            self._widget.panels = [[each.title, markup.render(each.blocks), each.open] for each in panels]
            self._widget.ranks = [[rank.rank, trials.name(trial, [rank]), printable(rank.node)] for rank in trial.ranks]
            self._panels_due = start + _PANELS_PERIOD
        # With very many ranks drawing is slow, and must leave the trial most of the time.
        self._drawn, self._summary_due = trial, start + 5 * (time.monotonic() - start)

    def _draw_log(self) -> None:
        lines, unseen, sent = [], [], 0
        for rank, screen in self._screens.items():
            room, waiting = _CHARACTERS // len(self._screens), screen.lines
            while waiting and room > 0:
                line = waiting.pop()
                html = _coloured(str(line))
                lines.append((line.order, rank, html))
                room, sent = room - len(html), sent + len(html)
            if earlier := screen.dropped + len(waiting):
                unseen.append([rank, earlier])
        self._widget.lines = [[rank, html] for _, rank, html in sorted(lines)]
        self._widget.unseen = unseen
        self._log_changed, self._log_due = False, time.monotonic() + sent / _CHARACTERS_A_SECOND


def _standing(trial: Trial) -> object:
    """When this changes, the panels are drawn at once."""
    return trial.outcome, [(rank.state, rank.stacks, bool(rank.steps), bool(rank.collectives)) for rank in trial.ranks]


def _parts(blocks: Sequence[Block]) -> list[str]:
    return [markup.render([block]) for block in blocks]
