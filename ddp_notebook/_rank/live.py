"""A rank that stays alive, and runs one cell after another among the same variables."""

import ctypes
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from ddp_notebook._payload import inbound, outbound, reuse
from ddp_notebook._payload.code import import_submodules
from ddp_notebook._protocol import outbox, wire
from ddp_notebook._protocol.cells import CellCommand, CellDone, Stale
from ddp_notebook._protocol.events import Note, Returned, Started
from ddp_notebook._rank import debugger, process, running, showing, values, wrappers
from ddp_notebook._rank.entry import Pipes, RankProcess
from ddp_notebook._rank.gate import Gate
from ddp_notebook._rank.variables import Variables
from ddp_notebook._taps import channels
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.run import run

_SECONDS_TO_UNWIND = 0.3  # after a stop, before the connections are broken
_LARGEST_VALUE = 256 * 2**20  # `model.train()` on a last line is the model


class LiveRank(RankProcess):
    def __init__(self, launch: wire.Launch, pipes: Pipes, scratch: str) -> None:
        super().__init__(launch, pipes, scratch)
        self._commands: queue.SimpleQueue[CellCommand] = queue.SimpleQueue()
        self._classes: list[type] = []
        self._idle = threading.Condition()
        self._is_busy, self._is_cut_off, self._has_received = True, False, False
        self._stale: tuple[Stale, ...] = ()
        self._modules = set(sys.modules)

    def _run(self, payload: int) -> None:
        os.close(payload)
        self._default = group = self._set_up()
        with process.loading(self._launch, group):
            self._variables = Variables(group.rank, group.size)
        showing.install()
        if collectives.is_up and self._launch.backend != "nccl":
            collectives.gate = Gate(group.new_client()).admit
        self._pulse.beat()
        outbox.post(Started(str(self._gpus.device)))
        code, pid = 0, os.getpid()
        while os.getpid() == pid:  # or a cell has forked, and this is the child
            self._interruptible = False
            self._report_done(code)
            command = self._commands.get()
            code = self._attempt(self._regroup if command.generation else self._run_cell, command)
        os._exit(code)

    def _attempt(self, work: Callable[[CellCommand], None], command: CellCommand) -> int:
        try:
            self._interruptible = True
            if self._stopping:
                raise KeyboardInterrupt
            work(command)
            self._interruptible = False
        except BaseException as error:  # the user's code ran
            self._interruptible = False
            showing.flush_figures()
            return self._fail(error)
        return 0

    def _run_cell(self, command: CellCommand) -> None:
        self._begin(command)
        self._phase = "load"
        self._variables.reload(command.edited)
        self._receive(command)
        import_submodules(command.submodules)
        self._phase = "run"
        value = self._variables.run(command)
        self._finish_watching(failed=False)
        showing.finish(value)
        if value is not None:
            self._send_back(value)
        outbox.post(Returned(values.summary(value)))

    def _begin(self, command: CellCommand) -> None:
        self._guard.move_to(command.store, command.undoes)
        process.guard_remote_writes(self._launch, self._guard, self._scratch)
        self._default.offer_again()
        if self._children:
            self._children.forget()
        run.cell_began.send()
        outbox.post(Started(str(self._gpus.device)))

    def _receive(self, command: CellCommand) -> None:
        try:
            if not command.payload:
                return
            with (
                open(Path(self._scratch, command.payload), "rb") as file,
                self._variables.receiving(command) as arrived,
            ):
                unpacked = outbound.unpack(file.fileno())
                arrived.update(unpacked.content.target.variables)
            reuse.received.add(command.first_token, unpacked.tracked)
            self._classes += unpacked.classes
            self._has_received = True
            running.adapt(unpacked.framework_objects, self._launch, self._gpus.device)
        finally:
            reuse.received.held = {}

    def _send_back(self, value: Any) -> None:
        try:
            with self._gpus.as_they_are():
                data = inbound.pack(value, self._classes, _LARGEST_VALUE)
        except inbound.TooLarge:
            outbox.post(Note("A value with more than 256 MiB of tensors stays in the ranks, so its .value is None."))
        except Exception:  # the user's reducers ran
            outbox.post(Note("A value that cannot be pickled stays in the ranks, so its .value is None."))
        else:
            wire.write_all(self._pipes.value, data)

    def _regroup(self, command: CellCommand) -> None:
        wrappers.retire()
        run.groups_lost.send()
        channels.start_generation(command.generation)
        self._default.start_again(command.generation)
        self._stale = wrappers.stale(reuse.variables())

    def _report_done(self, code: int) -> None:
        for stream in (sys.stdout, sys.stderr):
            if not getattr(stream, "closed", True):
                stream.flush()
        ctypes.CDLL(None).fflush(None)
        names, assigned = self._variables.take_names()
        imported = self._new_modules()
        has_written = self._guard.has_news
        with self._idle:
            dropped = reuse.received.hold()
            done = CellDone(
                code, names, assigned, dropped, imported, self._is_cut_off, has_written, self._has_received, self._stale
            )
            self._is_busy, self._is_cut_off, self._has_received, self._stale = False, False, False, ()
            self._idle.notify()
        outbox.send(done)
        os.kill(os.getppid(), signal.SIGCHLD)  # wakes the supervisor, which otherwise lets events wait

    def _new_modules(self) -> dict[str, str]:
        """The files of those that are the user's, in the order in which their imports ended."""
        if len(sys.modules) == len(self._modules):
            return {}
        before, self._modules = self._modules, set(now := dict(sys.modules))
        return {name: str(each.__file__) for name, each in now.items() if name not in before and reuse.is_users(each)}

    def _milliseconds_to_a_beat(self) -> float | None:
        return super()._milliseconds_to_a_beat() if self._is_busy else None

    def _obey(self, command: wire.Command) -> None:
        if command.verb == "cell":
            self._stopping = self._expects_stop = False
            self._is_busy = True
            debugger.begin_again()
            self._commands.put(msgspec.json.decode(command.text, type=CellCommand))
        elif self._is_busy:
            super()._obey(command)

    def _see_the_stop_through(self, grace: float) -> None:
        """A rank that waits in no collective keeps its groups."""
        with self._idle:
            if not self._idle.wait_for(lambda: not self._is_busy, _SECONDS_TO_UNWIND) and self._group:
                self._is_cut_off = True
                self._group.sever()
