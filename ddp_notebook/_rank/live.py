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

from ddp_notebook._files import stores
from ddp_notebook._payload import inbound, lending, outbound
from ddp_notebook._protocol import outbox, wire
from ddp_notebook._protocol.cells import Order, Rested
from ddp_notebook._protocol.events import Returned, Started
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
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._classes: list[type] = []
        self._resting = threading.Condition()
        self._is_busy, self._is_cut_off, self._has_received = True, False, False
        self._stale: tuple[tuple[str, str], ...] = ()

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
            self._rest(code)
            order = self._orders.get()
            code = self._attempt(self._regroup if order.generation else self._run_cell, order)
        os._exit(code)

    def _attempt(self, work: Callable[[Order], None], order: Order) -> int:
        try:
            self._interruptible = True
            if self._stopping:
                raise KeyboardInterrupt
            work(order)
            self._interruptible = False
        except BaseException as error:  # the user's code ran
            self._interruptible = False
            showing.flush_figures()
            return self._fail(error)
        return 0

    def _run_cell(self, order: Order) -> None:
        self._begin(order)
        self._phase = "load"
        self._receive(order)
        self._phase = "run"
        value = self._variables.run(order)
        self._finish_watching(failed=False)
        showing.finish(value)
        if value is not None:
            self._send_back(value)
        outbox.post(Returned(values.summary(value)))

    def _begin(self, order: Order) -> None:
        watch = self._guard.watch
        if (os.path.basename(watch.store), watch.is_strict) != (order.store, order.is_strict):
            (folder := stores.named(order.store)).mkdir(parents=True, exist_ok=True)
            self._guard.move_to(watch._replace(store=str(folder), is_strict=order.is_strict))
        self._default.offer_again()
        if self._children:
            self._children.forget()
        run.cell_began.send()
        outbox.post(Started(str(self._gpus.device)))

    def _receive(self, order: Order) -> None:
        try:
            if not order.parcel:
                return
            with open(Path(self._scratch, order.parcel), "rb") as file, self._variables.borrowing(order.cells):
                unpacked = outbound.unpack(file.fileno())
                lending.variables().update(unpacked.content.target.variables)
            lending.received.add(order.first_token, unpacked.lent)
            self._classes += unpacked.classes
            self._has_received = True
            running.adapt(unpacked.framework_objects, self._launch, self._gpus.device)
        finally:
            lending.received.held = {}

    def _send_back(self, value: Any) -> None:
        try:
            with self._gpus.as_they_are():
                data = inbound.pack(value, self._classes, _LARGEST_VALUE)
        except inbound.TooLarge:
            outbox.note("A value with more than 256 MiB of tensors stays in the ranks, so its .value is None.")
        except Exception:  # the user's reducers ran
            outbox.note("A value that cannot be pickled stays in the ranks, so its .value is None.")
        else:
            wire.write_all(self._pipes.value, data)

    def _regroup(self, order: Order) -> None:
        self._stale = wrappers.retire(lending.variables())
        run.groups_lost.send()
        channels.start_generation(order.generation)
        self._default.start_again(order.generation)

    def _rest(self, code: int) -> None:
        for stream in (sys.stdout, sys.stderr):
            if not getattr(stream, "closed", True):
                stream.flush()
        ctypes.CDLL(None).fflush(None)
        own, borrowed = self._variables.names()
        has_written = os.path.exists(os.path.join(self._guard.watch.store, "journal"))
        with self._resting:
            dropped = lending.received.hold()
            rested = Rested(
                code, own, borrowed, dropped, self._is_cut_off, has_written, self._has_received, self._stale
            )
            self._is_busy, self._is_cut_off, self._has_received, self._stale = False, False, False, ()
            self._resting.notify()
        outbox.send(rested)
        os.kill(os.getppid(), signal.SIGCHLD)  # wakes the supervisor, which otherwise lets events wait

    def _milliseconds_to_a_beat(self) -> float | None:
        return super()._milliseconds_to_a_beat() if self._is_busy else None

    def _obey(self, command: wire.Command) -> None:
        if command.verb == "cell":
            self._stopping = self._expects_stop = False
            self._is_busy = True
            debugger.begin_again()
            self._orders.put(wire.loads(Order, command.text.encode()))
        elif self._is_busy:
            super()._obey(command)

    def _see_the_stop_through(self, grace: float) -> None:
        """A rank that waits in no collective keeps its groups."""
        with self._resting:
            if not self._resting.wait_for(lambda: not self._is_busy, _SECONDS_TO_UNWIND) and self._group:
                self._is_cut_off = True
                self._group.sever()
