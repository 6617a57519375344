"""The parent of a trial's ranks on one machine: it starts them, relays what they say, and outlives none of them.

Unlike torchrun's agent it leaves the other ranks running when one fails, since they are the evidence.
"""

import contextlib
import os
import select
import selectors
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import psutil

from ddp_notebook._code import sources
from ddp_notebook._errors import WrongCall
from ddp_notebook._files import stores
from ddp_notebook._files.journal import Undoes
from ddp_notebook._files.listening import CallListener
from ddp_notebook._files.plan import GuardPlan
from ddp_notebook._payload import mapped_file
from ddp_notebook._processes import descendants
from ddp_notebook._protocol import codec, wire
from ddp_notebook._protocol.cells import CellCommand, CellDone
from ddp_notebook._protocol.events import Event, Exited, Stacks, Thread
from ddp_notebook._protocol.wire import Command, Frame, Kind, Launch
from ddp_notebook._stacks import dumps

# Events wait, since each relay takes a core from the ranks. They wait less when a pipe fills fast, or an answer is due.
_RELAY_INTERVAL, _SHORT_RELAY_INTERVAL = 0.25, 0.02
_BYTES_IN_A_RELAY = 16_384  # a quarter of a pipe
_SECONDS_OF_HASTE = 1.0  # after the start and after each command
_SECONDS_TO_ANSWER = 0.3
_CELL_DONE = codec.start_of(CellDone)


@dataclass
class _RankChild:
    rank: int
    pid: int
    commands: int
    pipes: dict[Kind, int]
    partial_line: bytes = b""
    last_heard: float = field(default_factory=time.monotonic)
    running: bool = True
    is_idle: bool = False  # it is live, and waits for a cell


class Supervisor:
    def __init__(self, link: int, inotify: int, payload: int | None = None) -> None:
        """Reads the launch from `link`, and the payload too unless it is given. A machine has one `inotify`."""
        self._link, self._parent = link, os.getppid()
        self._sending, self._ending = threading.Lock(), threading.Lock()
        self._children: dict[int, _RankChild] = {}
        self._asked = time.monotonic()
        self.launch = wire.loads(Launch, wire.read(link).body)
        if payload is None:
            with mapped_file.create() as file:
                mapped_file.write_at(file, 0, memoryview(wire.read(link).body))
                payload = os.dup(file.fileno())
        self._payload = payload
        self._scratch = tempfile.mkdtemp(prefix="ddp-")  # short, since sockets are made in it
        self._files = CallListener(inotify)

    def run(self, ranks: Mapping[int, Mapping[str, str]], after_fork: Callable[[], object] = lambda: None) -> NoReturn:
        """`ranks` gives each rank's own environment variables.

        `after_fork` may start threads. If it returns a service, we stay until the kernel hangs up, for others' ranks.
        """
        try:
            descendants.adopt_orphans()
            self._take_on_kernels_view()
            self._guard(self.launch.store, self.launch.undoes)
            for rank, variables in ranks.items():
                self._children[rank] = self._fork(rank, variables)
            os.close(self._payload)
            self._files.guarded.append(os.getpid())  # for the orphans that come to us
            self._files.start()
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            signal.signal(signal.SIGHUP, lambda *_: sys.exit())
            service = after_fork()
            wake_up, self._wake_relay = os.pipe()
            os.set_blocking(self._wake_relay, False)
            (listener := threading.Thread(target=self._listen, daemon=True)).start()
            self._relay(wake_up)
            if service is not None:
                listener.join()
        except (OSError, WrongCall) as error:
            print(f"The ranks could not be started or heard: {error}", file=sys.stderr)
        finally:
            self._end()

    def _take_on_kernels_view(self) -> None:
        launch = self.launch
        sources.adopt_cells({**launch.cells, **{file: (file, text) for file, text in launch.modules.values()}})
        with contextlib.suppress(OSError):  # another machine need not have the notebook's folder
            os.chdir(launch.cwd)
        if not launch.torchrun:
            os.environ.clear()
            os.environ.update(launch.environment)
            sys.path[:] = launch.path

    def _guard(self, store: str, undoes: Undoes) -> None:
        machine = os.environ["GROUP_RANK"] if self.launch.torchrun else ""
        self._files.follow(GuardPlan(str(stores.named(store)), undoes, self._scratch, machine, notes_connections=True))

    def _fork(self, rank: int, variables: Mapping[str, str]) -> _RankChild:
        log, events, value, commands = os.pipe(), os.pipe(), os.pipe(), os.pipe()
        ours, theirs = (log[0], events[0], value[0], commands[1]), (log[1], events[1], value[1], commands[0])
        pid = os.fork()
        if pid == 0:
            try:
                os.setsid()
                descendants.die_with_parent()
                siblings = [fd for child in self._children.values() for fd in (child.commands, *child.pipes.values())]
                for descriptor in (self._link, *ours, *siblings):
                    os.close(descriptor)
                os.dup2(log[1], 1)
                os.dup2(log[1], 2)
                os.environ.update(variables)
                self._files.leave()
                self._files.join()
                from ddp_notebook._rank import entry, live  # under torchrun, only the rank pays for importing torch

                kind = live.LiveRank if self.launch.is_live else entry.RankProcess
                entry.main(kind, self.launch, self._payload, entry.Pipes(*theirs[1:]), self._scratch)
            finally:
                os._exit(1)
        for descriptor in theirs:
            os.close(descriptor)
        for descriptor in ours:
            os.set_blocking(descriptor, False)
        return _RankChild(rank, pid, commands[1], {Kind.LOG: log[0], Kind.VALUE: value[0], Kind.EVENTS: events[0]})

    def _relay(self, wake_up: int) -> None:
        selector = selectors.DefaultSelector()
        signal.set_wakeup_fd(self._wake_relay, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        selector.register(wake_up, selectors.EVENT_READ)
        for child in self._children.values():
            for kind in (Kind.LOG, Kind.VALUE):
                selector.register(child.pipes[kind], selectors.EVENT_READ, (child, kind))
        interval, relayed = 0.0, time.monotonic()
        while running := [child for child in self._children.values() if child.running]:
            for key, _ in selector.select(None if all(child.is_idle for child in running) else interval):
                if key.data is None:
                    os.read(wake_up, 4096)
                elif self._forward(*key.data) == 0:
                    selector.unregister(key.fd)
            most = max(self._forward(child, Kind.EVENTS) or 0 for child in running)
            before, relayed = relayed, time.monotonic()
            interval = _SHORT_RELAY_INTERVAL if relayed < self._asked + _SECONDS_OF_HASTE else _RELAY_INTERVAL
            if most:
                interval = min(interval, (relayed - before) * _BYTES_IN_A_RELAY / most)
            for child in running:
                self._reap(child)

    def _forward(self, child: _RankChild, kind: Kind) -> int | None:
        """Returns the number of bytes read: 0 at the pipe's end, None if it holds nothing now."""
        try:
            data = os.read(child.pipes[kind], wire.CHUNK // 16)
        except BlockingIOError:
            return None
        body = data
        if kind == Kind.EVENTS and data:
            child.last_heard = time.monotonic()
            body, newline, child.partial_line = (child.partial_line + data).rpartition(b"\n")
            body += newline
            if self.launch.is_live and _CELL_DONE in body:
                child.is_idle = True
                self._drain(child, Kind.LOG, Kind.VALUE)  # the kernel reads no further
        if body:
            self._send(Frame(kind, child.rank, body))
        return len(data)

    def _drain(self, child: _RankChild, *kinds: Kind) -> None:
        for kind in kinds:
            for _ in range(32):  # more than a pipe holds, but bounded, since an orphan may still be writing
                if not self._forward(child, kind):
                    break

    def _reap(self, child: _RankChild) -> None:
        pid, status = os.waitpid(child.pid, os.WNOHANG)
        if not pid:
            return
        child.running = False
        with contextlib.suppress(OSError):
            if sys.platform != "linux":  # no orphan comes to us there
                os.killpg(child.pid, signal.SIGKILL)
        self._drain(child, *child.pipes)
        crash = dumps.parse(dumps.take(dumps.file_for(self._scratch, child.pid)))
        self._say(child, Exited(os.waitstatus_to_exitcode(status), crash[0] if crash else None))

    def _send(self, frame: Frame) -> None:
        with self._sending:
            wire.write(self._link, frame)

    def _say(self, child: _RankChild, event: Event) -> None:
        self._send(Frame(Kind.EVENTS, child.rank, codec.to_line(event)))

    def _listen(self) -> None:
        """The side thread. It never waits to write, so it sees the kernel go even when the link is clogged."""
        poller = select.poll()
        poller.register(self._link, select.POLLIN)
        with contextlib.suppress(EOFError, OSError, WrongCall):
            while os.getppid() == self._parent:
                if poller.poll(250):
                    self._obey(wire.read(self._link))
        self._end()

    def _obey(self, frame: Frame) -> None:
        if frame.kind == Kind.VARIABLES:
            self._keep(frame)
            return
        command = wire.loads(Command, frame.body)
        if command.verb == "cell" and (cell := wire.loads(CellCommand, command.text.encode())).store:
            self._guard(cell.store, cell.undoes)
        chosen = [child for rank, child in self._children.items() if child.running and frame.rank in (-1, rank)]
        self._asked = time.monotonic()
        for child in chosen:
            with contextlib.suppress(OSError):
                if command.verb == "kill":
                    os.kill(child.pid, signal.SIGKILL)
                else:
                    child.is_idle &= command.verb != "cell"
                    os.set_blocking(child.commands, command.verb == "cell")  # it may be long, and is waited for
                    wire.write(child.commands, frame)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_relay, b"\0")
        if command.verb == "stacks":
            threading.Thread(target=self._dump_stacks, args=(chosen,), daemon=True).start()

    def _keep(self, frame: Frame) -> None:
        """Ranks may still have the one before mapped, so that is not written to."""
        path = Path(self._scratch, f"variables-{frame.rank}")
        path.unlink(missing_ok=True)
        path.write_bytes(frame.body)

    def _dump_stacks(self, children: list[_RankChild]) -> None:
        """For workers, and for ranks that do not answer. A dump reads running threads, so it is the last resort."""
        asked = time.monotonic()
        workers = {child.rank: self._signal_workers(child) for child in children}
        time.sleep(_SECONDS_TO_ANSWER if any(workers.values()) else 0)
        with contextlib.suppress(OSError):
            for child in children:
                threads = [thread for pid in workers[child.rank] for thread in self._read_dump(pid, f"worker {pid}")]
                self._say(child, Stacks(tuple(threads), of_workers=True))
            time.sleep(max(asked + _SECONDS_TO_ANSWER - time.monotonic(), 0))
            silent = [child for child in children if child.running and child.last_heard < asked]
            for child in silent:
                os.kill(child.pid, dumps.DUMP_SIGNAL)
            time.sleep(_SECONDS_TO_ANSWER / 2)
            for child in silent:
                self._say(child, Stacks(tuple(self._read_dump(child.pid, "main")), is_dumped=True))

    def _signal_workers(self, child: _RankChild) -> list[int]:
        workers = [p for p in descendants.below(child.pid) if dumps.file_for(self._scratch, p.pid).exists()]
        for worker in workers:
            with contextlib.suppress(psutil.Error):
                worker.send_signal(dumps.DUMP_SIGNAL)
        return [worker.pid for worker in workers]

    def _read_dump(self, pid: int, name: str) -> list[Thread]:
        threads = dumps.parse(dumps.take(dumps.file_for(self._scratch, pid)), name)
        return threads if name == "main" else threads[:1]

    def _end(self) -> NoReturn:
        with self._ending:
            for child in self._children.values():
                child.running = False
            descendants.end_all()
            self._files.stop()
            shutil.rmtree(self._scratch, ignore_errors=True)
            # Closing the link tells the kernel that nothing is left, sooner than our exit would.
            os.close(self._link)
            os.nice(19)  # freeing torch's memory must not take a core from ranks that are still ending
            os._exit(0)
