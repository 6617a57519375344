"""A running trial in a notebook. The kernel sends bounded snapshots; tabs and the filter live in the browser."""

import collections
import dataclasses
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
from ddp_notebook._internals.ipykernel_shell import listener_of
from ddp_notebook._results.live import Output, PdbAnswer, Request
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
    prompt: Any = traitlets.Dict().tag(sync=True)  # pdb's, for a page that the kernel's own input box does not reach
    session = traitlets.Unicode().tag(sync=True)  # of the page that it does reach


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
        self._label, self._was_stopped = "", False
        self._wishes: collections.deque[object] = collections.deque()
        self._granted: set[str] = set()  # a message that is overheard is also delivered, later
        self._widget.on_msg(lambda _, content, buffers: self._grant(content))
        self._listener = listener_of(notebook.kernel())
        self._listener.hearers[self._widget.model_id] = self._hear
        self._widget.listening = self._listener.works
        self._widget.session = notebook.request().get("header", {}).get("session", "")
        self._widget.show()
        # For a notebook that is saved now, and opened when this kernel is gone.
        unended = [Headline(f"No result: {self._title} had not ended when this page last heard of it", "warn")]
        html = f'<div class="dn-unended unended-{self._widget.twin}">{markup.render(unended + notebook.stamp())}</div>'
        self._unended = notebook.CellOutput()
        self._unended.show(notebook.NOTHING | {"text/html": markup.page(html)})

    def begin_run(self, label: str) -> None:
        """For one of several trials that share the widget."""
        self._label, self._screens, self._logs, self._drawn, self._log_changed = label, {}, {}, None, True
        self.say(f"Starting {self._title} ({label})")

    def say(self, text: str) -> None:
        self._listener.poll()
        self._widget.summary = _parts([Headline(clip(text, 160), "busy")])

    def update(self, snapshot: Trial, output: Sequence[Output]) -> None:
        height = max(3, min(_LINES_PER_RANK, _LINES // max(1, len(snapshot.ranks))))
        for rank, pieces in itertools.groupby(output, key=lambda piece: piece.rank):
            if rank not in self._screens:
                self._screens[rank] = Screen(height, self._clock)
            self._screens[rank].write("".join(piece.text for piece in pieces))
            self._log_changed = True
        self._logs |= {piece.rank: piece.whole for piece in output}
        with self._widget.hold_sync():
            self._widget.prompt = dataclasses.asdict(snapshot._prompt) if snapshot._prompt else {}
            if self._log_changed and time.monotonic() >= self._log_due:
                self._draw_log()
            if snapshot is not self._drawn and time.monotonic() >= self._summary_due:
                self._draw_summary(snapshot)

    def requests(self) -> Sequence[Request]:
        self._listener.poll()
        while self._wishes:
            self._grant(self._wishes.popleft())
        return [self._requests.popleft() for _ in range(len(self._requests))]

    def close(self, result: Trial | None) -> None:
        blocks: list[Block] = [Headline(f"{self._title} did not run to its end", "warn")]
        with self._widget.hold_sync():
            self._end()
            self._draw_log()
            if result is None:
                self._widget.summary, self._widget.panels = _parts(blocks), []
            else:
                self._draw_summary(result)
                notebook.first_showing(result)
                blocks = outlines.outline(result)
        notebook.publish(plain.render(blocks), markup.page(self._widget.twin_html(blocks)))
        self._screens, self._drawn = {}, None  # the widget keeps this view, which must not keep the ranks' values

    def dismiss(self) -> None:
        """In place of `close`, where something else shows the result."""
        self._end()
        self._widget.take_away()

    def _end(self) -> None:
        self._listener.poll()
        del self._listener.hearers[self._widget.model_id]
        if self._was_stopped:  # also when Stop came too late to stop anything
            notebook.note_stop()
        self._widget.running, self._widget.prompt = False, {}
        self._unended.show(notebook.NOTHING)

    def _hear(self, content: object) -> None:
        match content:
            case {"do": "stop"}:
                self._requests.append("stop")
                self._was_stopped = True
            case {"do": "answer", "number": int(number), "text": str(text)}:
                self._requests.append(PdbAnswer(number, text))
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

    def _draw_summary(self, trial: Trial) -> None:
        start = time.monotonic()
        named = dataclasses.replace(trial, target=f"{trial.target} ({self._label})") if self._label else trial
        self._widget.summary = _parts(trials.summary(named))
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
