"""Follows the ranks of one trial until it is over, and brings it to an end when it will not end by itself."""

import selectors
import time
from collections.abc import Callable, Sequence

from ddp_notebook import _diagnose
from ddp_notebook._protocol import codec, events, wire
from ddp_notebook._protocol.wire import Command, Frame, Kind
from ddp_notebook._results.live import Output, PdbAnswer, Request
from ddp_notebook._results.trial import Outcome, Stack
from ddp_notebook._trial import prompts
from ddp_notebook._trial.interrupts import Interrupts
from ddp_notebook._trial.link import Link
from ddp_notebook._trial.logs import Log

# Seconds. A stop takes at most _FOR_STACKS + _FOR_CLEANUP + _TO_DIE, which must stay under 5.
_TICK = 0.1
_FOR_PEERS = 1.0  # after a failure or a clash, for the other ranks to show their side of it
_FOR_STACKS = 0.8
_FOR_CLEANUP, _FOR_CLEANUP_IN_DEADLOCK = 2.5, 1.3
_TO_DIE = 1.2
_FOR_LOADING = 30.0  # after which the time limit runs even though a rank has not started
SECONDS_TO_MEET = 90.0

Show = Callable[[Sequence[Output]], Sequence[Request]]


class Loop:
    def __init__(
        self, links: Sequence[Link], diagnosis: _diagnose.Diagnosis, logs: int, interrupts: Interrupts
    ) -> None:
        """There are more `logs` than ranks when one process holds several replicas."""
        self.diagnosis, self.history = diagnosis, diagnosis.history
        self.logs = [Log(rank) for rank in range(logs)]
        self.values: list[list[bytes]] = [[] for _ in self.history.ranks]
        self.lost: list[Link] = []
        self._links, self._interrupts = links, interrupts
        self.prompts = prompts.Prompts(self.history)
        self._output: list[Output] = []
        self._begun = self._shown = time.monotonic()
        self._heard: dict[int, float] = {}
        self._started: dict[int, float] = {}
        self._exited: dict[int, float] = {}
        self._stacks_heard: dict[int, float] = {}
        self._raised: dict[int, float] = {}
        self._in_debugger = 0.0
        self._wants_stop = False

    def seconds(self, rank: int | None = None) -> float:
        if rank is None:
            return time.monotonic() - self._begun
        return self._exited.get(rank, time.monotonic()) - self._started[rank] if rank in self._started else 0.0

    def seconds_at(self, rank: int, stack: Stack) -> float | None:
        """How far into the trial the rank's stack was as given."""
        moment = {"asked": self._stacks_heard, "raised": self._raised}.get(stack.moment, self._exited).get(rank)
        return None if moment is None else moment - self._begun

    def run(self, timeout: float | None, show: Show) -> Outcome:
        self._show = show
        with selectors.DefaultSelector() as self._selector:
            for link in self._open():
                self._selector.register(link.stream, selectors.EVENT_READ, link)
            outcome = self._follow(timeout)
            self._end(outcome)
        self._tick()
        if self._wants_stop or self.history.is_stopped_in_pdb:
            self._interrupts.note_stop()
        return outcome

    def _end(self, outcome: Outcome) -> None:
        if self._running():
            self._stop(_FOR_CLEANUP_IN_DEADLOCK if outcome == "deadlocked" else _FOR_CLEANUP)
        self._pump_until(lambda: not self._running() and not self._open(), _TO_DIE, then=self._hang_up)

    def _follow(self, timeout: float | None) -> Outcome:
        records = self.history.ranks
        while self._running():
            before = time.monotonic()
            self._pump()
            if self._wants_stop or self._interrupts.count or any(record.interrupted for record in records):
                return "stopped"
            if self.history.wanted or self.history.wants_gpus:
                return "failed"
            _diagnose.excuse_waits_on_the_limit(self.history)
            if any(record.debugging for record in records):
                self._serve_prompt()
                self._in_debugger += time.monotonic() - before
            elif self._has_failed():
                self._pump_until(lambda: not self._running(), _FOR_PEERS)
                _diagnose.excuse_waits_on_the_limit(self.history)
                if self._has_failed() and not any(record.debugging for record in records):
                    return "failed"
            elif _diagnose.is_deadlocked(self.history):
                self._pump_until(self._has_every_side, _FOR_PEERS)
                return "deadlocked"
            elif self._running() and all(records[rank].waits_on_the_limit for rank in self._running()):
                break
            elif timeout is not None and self._seconds_running() > timeout:
                return "finished" if all(records[rank].has_reached_limit for rank in self._running()) else "timed-out"
        if any(record.interrupted for record in records):
            return "stopped"
        return "failed" if self._has_failed() or _diagnose.is_deadlocked(self.history) else "finished"

    def _has_failed(self) -> bool:
        return bool(self.lost) or any(record.failure or record.has_died for record in self.history.ranks)

    def _has_every_side(self) -> bool:
        clash = self.history.ledger.clash
        return clash is None or not self.history.ledger.absent(clash)

    def _seconds_running(self) -> float:
        if len(self._started) == sum(len(link.ranks) for link in self._links):
            return time.monotonic() - max(self._started.values()) - self._in_debugger
        return time.monotonic() - max(self._heard.values(), default=time.monotonic()) - _FOR_LOADING

    def _running(self) -> list[int]:
        return [rank for link in self._open() for rank in link.ranks if rank not in self._exited]

    def _open(self) -> list[Link]:
        return [link for link in self._links if link.is_open]

    def _stop(self, grace: float) -> None:
        records = self.history.ranks
        if self._heard:
            self._ask_for_stacks(is_last=True)
            self._pump_until(
                lambda: all(records[r].threads is not None and records[r].workers is not None for r in self._running()),
                _FOR_STACKS,
            )
        self.history.freeze()
        if self._heard:
            self._command(Command("stop", grace=grace))
            interrupts = self._interrupts.count  # one more means that the user will not wait
            self._pump_until(lambda: not self._running() or self._interrupts.count > interrupts, grace)
        self._command(Command("kill"))

    def _hang_up(self) -> None:
        """The first supervisor or node holds the store, so it stays until every rank has ended."""
        if not self._running() or not self._heard:
            for link in self._links:
                link.hang_up()

    def _ask_for_stacks(self, *, is_last: bool = False) -> None:
        for rank in self._running():
            self.history.ranks[rank].threads = self.history.ranks[rank].workers = None
        self._command(Command("stacks", is_last=is_last))

    def _command(self, command: Command, rank: int = -1) -> None:
        for link in self._open():
            link.send(Frame(Kind.COMMAND, rank, wire.dumps(command)))

    def _serve_prompt(self) -> None:
        rank = self.prompts.next_rank()
        if rank is not None:
            self._tick()
            answer = self.prompts.ask(rank, lambda: self._goes_on_at_prompt(rank), self._interrupts)
            if answer is not None:
                self._command(Command("input", answer), rank)
            for link in self._links:
                link.last_heard = time.monotonic()  # in a terminal, we were not listening

    def _goes_on_at_prompt(self, rank: int) -> bool:
        if not self._interrupts.count:
            self._pump()
        return rank in self._running() and not self._wants_stop and not self._interrupts.count

    def _pump_until(self, done: Callable[[], bool], seconds: float, then: Callable[[], None] = lambda: None) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            then()
            self._pump()

    def _pump(self) -> None:
        for key, _ in self._selector.select(_TICK / 2):
            for frame in key.data.receive():
                self._take(frame)
            if not key.data.is_open:
                self._drop(key.data)
        now = time.monotonic()
        for link in self._open():
            never_met = now - self._begun > SECONDS_TO_MEET and not any(rank in self._heard for rank in link.ranks)
            if link.node and (now - link.last_heard > wire.SECONDS_OF_SILENCE or never_met):
                self._drop(link)
        if now - self._shown >= _TICK:
            self._tick()

    def _drop(self, link: Link) -> None:
        link.is_open = False
        self._selector.unregister(link.stream)
        if not self.history.is_frozen and any(rank not in self._exited for rank in link.ranks):
            self.lost.append(link)

    def _tick(self) -> None:
        output, self._output = self._output, []
        requests = self._show(output)
        self._shown = time.monotonic()
        self._wants_stop |= "stop" in requests
        if "stacks" in requests and not self.history.is_frozen:
            self._ask_for_stacks()
        for request in requests:
            if isinstance(request, PdbAnswer):
                self.prompts.offer(request)

    def _take(self, frame: Frame) -> None:
        if frame.kind == Kind.LOG:
            self._log(frame.rank, frame.body)
        elif frame.kind == Kind.VALUE:
            self.values[frame.rank].append(frame.body)
        elif frame.kind == Kind.EVENTS:
            self._heard.setdefault(frame.rank, time.monotonic())
            for line in frame.body.splitlines():
                self._handle(frame.rank, codec.from_line(line))

    def _handle(self, rank: int, event: events.Event) -> None:
        self.diagnosis.add(rank, event)
        match event:
            case events.Started():
                self._started[rank] = time.monotonic()
            case events.Exited():
                self._exited[rank] = time.monotonic()
            case events.Stacks() if not self.history.is_frozen:
                self._stacks_heard[rank] = time.monotonic()
            case events.Raised() if self.history.ranks[rank].failure:
                self._raised.setdefault(rank, time.monotonic())
            case events.ReplicaOutput():
                self._log(event.replica % len(self.logs), event.text.encode(errors="replace"))
            case events.Debugging():
                self.prompts.add(rank, event)

    def _log(self, rank: int, data: bytes) -> None:
        self._output.append(Output(rank, self.logs[rank].add(data), self.logs[rank].whole))
