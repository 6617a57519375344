"""Runs a check in a forked child, which contains what user code does: crash, hang, or change itself."""

import contextlib
import faulthandler
import gc
import math
import os
import signal
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Pipe
from typing import Any, NoReturn, TypeVar

import psutil

from ddp_notebook import _frameworks
from ddp_notebook._check.child import sandbox
from ddp_notebook._check.child.watch import Accident, NeedsCopies, Watch
from ddp_notebook._files import children
from ddp_notebook._internals import forking, interrupts, multiprocessing_state, torch_pickling

T = TypeVar("T")

_POLL_SECONDS = 0.05
_SURVEY_SHARE = 0.6  # of the time left; the rest goes to naming what the survey found
_STALL_SHARE = 0.5  # of the time left, for any one object; the rest goes to the other objects


class NoFork(Exception):
    """This platform has no fork, or cannot afford one now."""


class NoAnswer(Exception):
    """The child gave no result, and no object is to blame. The message says what happened."""


def run(work: Callable[[Watch], T], seconds: float, on_steps: Callable[[int], None]) -> T:
    """`work(watch)` in a child. After an accident it starts again, and that step raises `KnownAccident`."""
    deadline = time.monotonic() + seconds
    accidents: dict[int, Accident] = {}
    copies_all = False
    with (
        tempfile.TemporaryDirectory(prefix="ddp_notebook-", ignore_cleanup_errors=True) as scratch,
        sandbox.guarding(scratch) as guard,
    ):
        while (left := deadline - time.monotonic()) > 0:
            watch = Watch(left * _SURVEY_SHARE, accidents, isolated=True)
            with contextlib.ExitStack() as stack:
                child = _CheckChild(stack, watch, guard)
                child.start(work, scratch, left, copies_all)
                outcome = _await(child, deadline, on_steps)
                step, _ = watch.position
            if isinstance(outcome, _Answer):
                if outcome.needs_copies:
                    copies_all = True
                    continue
                if outcome.error:
                    raise NoAnswer(f"The check itself failed, which is a bug in ddp_notebook:\n{outcome.error}")
                result: T = outcome.value
                return result
            if outcome is None:
                break
            if not step:
                raise NoAnswer(f"The process that ran the check {outcome.description}.")
            accidents[step] = outcome
    raise NoAnswer(f"The check did not finish in {seconds:.3g} s.")


class _Answer:
    def __init__(self, value: Any = None, error: str = "", needs_copies: bool = False) -> None:
        self.value, self.error, self.needs_copies = value, error, needs_copies


def fork() -> int:
    try:
        with contextlib.suppress(OSError):
            return forking.fork()
        gc.collect()  # a large tensor that is only garbage can be what the system will not promise memory for
        return forking.fork()
    except (AttributeError, OSError, RuntimeError) as error:
        raise NoFork(str(error)) from error


def end(pid: int) -> None:
    """Kill a child of ours and whatever it started, and collect it."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


class _CheckChild:
    """All that it holds is released by `stack`."""

    def __init__(self, stack: contextlib.ExitStack, watch: Watch, guard: children.ChildGuard) -> None:
        self._stack, self.watch, self._guard = stack, watch, guard
        self.pipe, self._writer = (stack.enter_context(each) for each in Pipe(duplex=False))

    def start(self, work: Callable[[Watch], Any], scratch: str, seconds: float, copies_all: bool) -> None:
        with interrupts.held_back():  # or the child could be left running, or run on as if it were the kernel
            self.pid = fork()
            if not self.pid:
                self._serve(work, scratch, seconds, copies_all)
            self._stack.callback(end, self.pid)
        self._writer.close()

    def _serve(self, work: Callable[[Watch], Any], scratch: str, seconds: float, copies_all: bool) -> NoReturn:
        try:
            try:
                gc.disable()  # a collection would run finalizers of the kernel's garbage, and copy every page
                _detach(seconds)
                sandbox.enter(scratch, self.watch, self._writer, self._guard, copies_all=copies_all)
                torch_pickling.use_one_thread()
                with _frameworks.without_runs():
                    answer = _Answer(work(self.watch))
            except NeedsCopies:
                answer = _Answer(needs_copies=True)
            multiprocessing_state.clean_up()
            self._writer.send(answer)
        except BaseException:
            self._writer.send(_Answer(error=traceback.format_exc(limit=-8)))
        finally:
            os._exit(0)  # no exit handler or __del__ may run: they belong to the kernel


def _detach(seconds: float) -> None:
    import resource

    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(min(math.ceil(seconds) + 2, 2**30))  # ends a hung child whose kernel was killed
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.showwarning = lambda *arguments, **keywords: None


def _await(child: _CheckChild, deadline: float, on_steps: Callable[[int], None]) -> _Answer | Accident | None:
    pid, pipe, watch = child.pid, child.pipe, child.watch
    position, since = watch.position, time.monotonic()
    patience = (deadline - since) * _STALL_SHARE
    memory_limit = 0
    while not pipe.poll(_POLL_SECONDS):
        now = time.monotonic()
        if now > deadline:
            return None
        if position != watch.position:
            position, since = watch.position, now
            on_steps(position[1])
        elif position[0] and now - since > patience:
            return Accident("hang", f"gave no answer in {patience:.3g} s")
        with contextlib.suppress(psutil.Error):
            used = psutil.Process(pid).memory_info().rss
            memory_limit = memory_limit or used + psutil.virtual_memory().available // 2
            if used > memory_limit:
                return Accident("endless", "took half of the free memory")
    try:
        answer: _Answer = pipe.recv()
    except (EOFError, OSError):
        return Accident("crash", _ending(pid))
    return answer


def _ending(pid: int) -> str:
    try:
        # WNOWAIT leaves the child uncollected, so that its id cannot be reused before `end`.
        status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    except (AttributeError, ChildProcessError):  # macOS has waitid from Python 3.13
        status = None
    if status is None:
        return "died"
    if status.si_code == os.CLD_EXITED:
        return f"exited with code {status.si_status}"
    names = {int(number): number.name for number in signal.Signals}
    return f"died of {names.get(status.si_status, 'a signal')} ({signal.strsignal(status.si_status)})"
