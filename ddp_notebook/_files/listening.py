"""Answers for the system calls of guarded processes, from a thread of a process above them."""

import contextlib
import errno
import json
import os
import select
import socket
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from ddp_notebook._files import calls, stores
from ddp_notebook._files.gates import ExitGate
from ddp_notebook._files.journal import Remark
from ddp_notebook._files.keeping import FileOperation, Keeper, StoreClosed
from ddp_notebook._files.plan import GuardPlan
from ddp_notebook._internals import seccomp

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_FOR_MORE = 0.001  # calls often come in a row, and a close between two is then not woken for
_STOP = b"stop"
_Own = Callable[[Path], contextlib.AbstractContextManager[object]]
# In a process that has joined a listener: whether its system calls are heard, and the plan at that time.
is_heard = False
joined: GuardPlan | None = None


class CallListener:
    """Make it before the fork, call `join` in each child, and then `start` in the parent."""

    def __init__(self, inotify: int, spares: Callable[[str], bool] = lambda path: False) -> None:
        """It closes `inotify`. To remove or rename a path that it `spares` does nothing, and seems to succeed."""
        seccomp.prepare()
        self._inotify, self._spares = inotify, spares
        self.guarded: list[int] = []
        self._desk, self.far_desk = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._thread = threading.Thread(target=self._serve, name="ddp_notebook files", daemon=True)
        self._lock, self._owned = threading.RLock(), contextlib.ExitStack()
        self._keeper: Keeper | None = None
        self._open: Callable[[], contextlib.AbstractContextManager[object]] | None = None
        self._has_unfiltered, self._looked = False, 0.0

    def join(self) -> bool:
        """False where the system refuses the filter. The child must have only one thread."""
        global is_heard, joined
        assert self._keeper
        listener = seccomp.install()
        if listener is None:
            self.far_desk.send(b"%d" % os.getpid())
        else:
            socket.send_fds(self.far_desk, [b"%d" % os.getpid()], [listener])
            os.close(listener)
        self.far_desk.close()
        is_heard, joined = listener is not None, self._keeper.plan
        return is_heard

    def leave(self) -> None:
        """In a child that has the listener's other descriptors too."""
        self._desk.close()
        os.close(self._inotify)

    def follow(self, plan: GuardPlan, own: _Own = stores.owning, *, is_lazy: bool = False) -> None:
        """Changes from now on are kept in that store. It is entered through `own`, now or when first it is needed."""
        with self._lock:
            earlier = self._keeper
            if earlier and earlier.plan == plan:
                return
            self._owned.close()
            self._keeper, self._open = Keeper(plan, self.guarded, self._inotify), lambda: own(Path(plan.store))
            self._owned.callback(self._keeper.journal.close)
            keeper = self._keeper if is_lazy else self._entered()
            if earlier and earlier.plan.store != plan.store:
                keeper.take_over(earlier)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Call it when the guarded processes are gone."""
        if self._thread.is_alive():
            self.far_desk.send(_STOP)
            self._thread.join()
        self._owned.close()

    def close(self) -> None:
        """It can take Linux many milliseconds to close an inotify that has been used."""
        self.stop()
        self.far_desk.close()
        self.leave()

    def _entered(self) -> Keeper:
        assert self._keeper
        if self._open:
            self._owned.enter_context(self._open())
            self._open = None
        return self._keeper

    def _serve(self) -> None:
        poller, desk = select.poll(), self._desk.fileno()
        poller.register(desk, select.POLLIN)
        listeners: dict[int, ExitGate] = {}
        has_kept = False  # which takes the waiting events too
        try:
            while True:
                assert self._keeper
                is_due = self._has_unfiltered or self._keeper.journal.writing
                seconds = _SECONDS_FOR_MORE if has_kept else _SECONDS_BETWEEN_LOOKS if is_due else None
                is_polled = self._keeper.authorship.is_watching and not has_kept
                poller.register(self._inotify, select.POLLIN if is_polled else 0)
                ready = dict(poller.poll(seconds and seconds * 1000))
                with self._lock:
                    has_kept = False
                    for listener in listeners.keys() & ready.keys():
                        if not ready[listener] & select.POLLIN:
                            poller.unregister(listener)
                        elif call := seccomp.receive(listener):
                            has_kept |= self._answer(call, listeners[listener])
                    has_events = self._inotify in ready and not has_kept
                    if is_due or has_events:
                        self._look(has_events=has_events)
                if desk in ready:
                    word, received, _, _ = socket.recv_fds(self._desk, 16, 1)
                    if word == _STOP:
                        return
                    self.guarded.append(int(word))
                    if not received:
                        self._has_unfiltered = bool(self._entered())
                    for listener in received:
                        os.set_inheritable(listener, False)
                        listeners[listener] = ExitGate(self._keeper.plan.scratch, int(word))
                        poller.register(listener, select.POLLIN)
        finally:
            for listener in listeners:  # from now on a held call fails, and none gets through unheard
                os.close(listener)
            self._look(has_events=bool(self._keeper and self._keeper.authorship.is_watching))

    def _look(self, *, has_events: bool) -> None:
        keeper, is_time = self._keeper, time.monotonic() > self._looked + _SECONDS_BETWEEN_LOOKS / 2
        if not keeper or not (has_events or (is_time and os.path.exists(keeper.journal.file))):
            return
        try:
            self._entered().held(keeper.authorship.catch_up)
            if is_time:
                self._looked = time.monotonic()
                keeper.held(keeper.authorship.look_again)
                os.utime(keeper.journal.file)  # after a machine's death, later versions are known not to be ours
        except (OSError, StoreClosed):  # what is not known to be closed stays the trial's
            keeper.authorship.is_watching = False
            self._looked = time.monotonic()

    def _answer(self, call: seccomp.HeldCall, gate: ExitGate) -> bool:
        """Returns whether a file was kept for it."""
        assert self._keeper
        operation, may_pass = None, True
        try:
            if call.kind == "start":
                may_pass = gate.lets_start(call.thread, lambda: call.text("path"))
            elif call.kind == "connect":
                if connected := calls.connection(call):
                    may_pass = gate.lets_connect(call.thread, connected[0], has_peers=bool(self._keeper.plan.machine))
                self._note(connected if may_pass else None)
            else:
                operation = calls.operation(call)
        except (OSError, OverflowError) as error:
            if isinstance(error, PermissionError) and str(error.filename).endswith(
                "/mem"
            ):  # it has asked not to be read
                self._entered().remark(Remark("unheard", f"{_name_of(call.thread)}: its calls could not be read"))
        if not may_pass:
            call.end(errno.EPERM)
        elif operation and operation.kind in ("remove", "rename") and any(map(self._spares, operation[1:3])):
            call.end()
        elif operation is None or self._keeper.ignores(operation):
            call.go_on()
        else:
            try:
                self._keep(call, operation)
                return True
            except OSError as error:
                call.end(error.errno or errno.EIO)
            except Exception:  # a fault of ours must neither hang the caller nor let its change through
                traceback.print_exc()
                call.end(errno.EIO)
        return False

    def _keep(self, call: seccomp.HeldCall, operation: FileOperation) -> None:
        keeper = self._entered()
        try:
            private = keeper.before(call.thread, operation)
        except StoreClosed:
            plan = keeper.plan._replace(store=str(stores.named(stores.new_name())), undoes="never")
            self.follow(plan, stores.between_cells)
            self._keep(call, operation)
            return
        if private:
            descriptor = os.open(private, operation.flags & ~os.O_CREAT)
            try:
                call.end_with(descriptor, operation.flags)
            finally:
                os.close(descriptor)
        elif not call.go_on() and operation.kind == "open":
            with contextlib.suppress(OSError, StoreClosed):
                keeper.held(lambda: keeper.authorship.withdraw(operation.path))

    def _note(self, connected: tuple[str, int] | None) -> None:
        if connected and self._keeper and self._keeper.plan.notes_connections:
            with open(os.path.join(self._entered().plan.store, stores.CONNECTIONS), "a") as file:
                file.write(f"{json.dumps(connected)}\n")


def _name_of(thread: int) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{thread}/comm").read_text(errors="replace").strip()
    return "a process"
