"""The life of one rank, from the fork to its exit. It follows torchrun's environment variables."""

import bdb
import contextlib
import ctypes
import dataclasses
import functools
import math
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from ddp_notebook import _frameworks, _json, _measuring, _probes, _sizing
from ddp_notebook._diagnose.faults.missing_name import Unsupported
from ddp_notebook._findings import Location
from ddp_notebook._internals import interpreter, lookup, operators, torch_compiler
from ddp_notebook._internals.lookup import MissingName
from ddp_notebook._payload import inbound, outbound, settings, targets, tensors
from ddp_notebook._probes import children, pulse
from ddp_notebook._probes.placements import Placements
from ddp_notebook._probes.profiling import Profiler
from ddp_notebook._probes.progress import StepCount
from ddp_notebook._protocol import codec, outbox, wire
from ddp_notebook._protocol.events import Debugging, Interrupted, Phase, ReachedLimit, Returned, Started
from ddp_notebook._rank import debugger, gpus, process, running, spawning, values
from ddp_notebook._rank.group import DefaultGroup
from ddp_notebook._rank.smoke_test import SmokeTest
from ddp_notebook._rank.step_limit import StepLimit
from ddp_notebook._stacks import dumps, failures, reporting, threads
from ddp_notebook._stacks import tensors as held_tensors
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.steps import steps

_STOP_SIGNAL = signal.SIGUSR2  # frameworks take SIGINT, SIGTERM and SIGUSR1 for themselves
_STOPPED = 130
_SECONDS_FOR_EXIT_HANDLERS = 0.5
_SECONDS_FOR_THREADS = 2.0
_SECONDS_TO_UNWIND = 30.0  # after the last of `steps`, for `finally` blocks


class Pipes(NamedTuple):
    events: int
    value: int
    commands: int


class RankProcess:
    def __init__(self, launch: wire.Launch, pipes: Pipes, scratch: str) -> None:
        self._launch, self._pipes, self._scratch = launch, pipes, scratch
        self._pulse = pulse.Pulse()
        self._group: DefaultGroup | None = None
        self._gpus = gpus.Gpus()
        self._phase: Phase = "run"
        self._interruptible = True
        self._leaving = threading.Lock()
        self._stopping = self._expects_stop = False
        self._limit = StepLimit(launch.steps, cuts_epoch=launch.cuts_epoch)
        self._smoke_test: SmokeTest | None = None
        self._children: children.ChildSteps | None = None
        self._must_end_by = math.inf

    def live(self, payload: int) -> NoReturn:
        """`payload` is the descriptor of its file."""
        events, pid = self._pipes.events, os.getpid()
        outbox.open_to(lambda batch: wire.write_all(events, codec.to_lines(batch)))
        lookup.report_to(outbox.unwatched)
        dumps.enable_with_children(self._scratch)
        signal.signal(_STOP_SIGNAL, self._on_stop_signal)
        threading.Thread(target=self._listen, name=threads.SIDE_THREAD, daemon=True).start()
        try:
            self._run(payload)
            code = 0
        except BaseException as error:  # the user's code ran
            code = self._fail(error)
        self._interruptible = False
        if os.getpid() != pid:  # the user's code forked, and the child returned
            os._exit(code)
        self._leave(code)

    def _set_up(self) -> DefaultGroup:
        launch = self._launch
        self._guard = process.prepare(launch, self._scratch)
        self._gpus = gpus.provide(launch)
        tensors.receive_on(self._gpus.device)
        debugger.install()
        reporting.watch_threads()
        self._group = group = DefaultGroup(launch, self._gpus.leave_the_choice)
        if launch.watch and launch.strategy == "ddp":
            _probes.start()
        if launch.measure:
            _measuring.install(launch.measure)
        if launch.sizing:
            _sizing.install(launch.sizing, group.new_client(), self._limit)
            _probes.start([Placements])  # a rank that uses a peer's GPU takes that one's memory
        self._count_steps()
        for framework in _frameworks.FRAMEWORKS if launch.strategy == "ddp" else ():
            # A script's own spawn is stood in for.
            framework.use_the_ranks(may_spawn=not launch.has_group and launch.played_nodes == 1)
        if launch.has_group:  # first, since a module that the target imports may want it
            group.start()
        return group

    def _run(self, payload: int) -> None:
        launch, group = self._launch, self._set_up()
        device = self._gpus.device
        self._phase = "load"
        with process.loading(launch, group):
            unpacked = outbound.unpack(payload)
        os.close(payload)
        self._phase = "run"
        self._pulse.beat()
        outbox.send(Started(str(device)))
        if launch.profile:
            Profiler(self._gpus.real, self._scratch).start()
        call = unpacked.content
        if isinstance(script := call.target, targets.Script):
            spawns = spawning.Spawns(launch, group, self._scratch, self._wait, lambda e: self._leave(self._fail(e)))
            call = dataclasses.replace(call, target=functools.partial(_run_script, spawns, script))
        value = running.run(call, unpacked.framework_objects, launch, device, self._limit)
        self._end_if_refused(tuple)
        self._finish_watching(failed=False)
        try:
            with self._gpus.as_they_are():
                data = inbound.pack(value, unpacked.classes)
        except Exception as error:  # the user's reducers ran
            values.explain(value, error)
        else:
            wire.write_all(self._pipes.value, data)
        outbox.send(Returned(values.summary(value)))

    def _count_steps(self) -> None:
        limit = self._limit
        limit.before_ending, limit.on_overrun = self._before_ending, self._end_in_place
        StepCount().start()
        if self._launch.cuts_epoch:
            watch = self._launch.watch and self._launch.strategy == "ddp"
            self._smoke_test = SmokeTest(limit, self._scratch, self._end_after_training, watch=watch).start()
        limit.start()
        for framework in _frameworks.FRAMEWORKS:
            framework.count_steps(limit, is_quiet=self._launch.is_quiet)
        self._children = children.ChildSteps(self._scratch, limit.limit)

    def _wait(self, wait: Callable[[], object]) -> None:
        collectives.after_returning(self._launch.nprocs, wait)

    def _before_ending(self, is_after_trainer: bool) -> None:
        self._finish_watching(failed=False)
        outbox.send(ReachedLimit(is_after_trainer))
        self._must_end_by = time.monotonic() + _SECONDS_TO_UNWIND

    def _end_in_place(self, why: str = "The code went on after its last step") -> NoReturn:
        """Without exit handlers, which would wait for the very work that is being ended."""
        outbox.note(f"{why}, so the trial ended it where it stood.")
        outbox.send(Returned("None"))
        os._exit(0)

    def _end_if_refused(self, where: Callable[[], tuple[Location, ...]]) -> None:
        if self._smoke_test and self._smoke_test.after_training.notice_refusal(where):
            self._end_after_training()

    def _end_after_training(self) -> NoReturn:
        """From any thread, where the code would start a program or send something."""
        if self._launch.sizing:
            _probes.finish(failed=False)  # which has the figures written
        outbox.send(ReachedLimit(), Returned("None"))
        os._exit(0)

    def _finish_watching(self, *, failed: bool) -> None:
        if self._children:
            self._children.report(steps.count)
        if not failed and not self._limit.has_ended:
            self._gpus.finish()
        if not self._limit.has_ended:
            _probes.finish(failed=failed, goes_on=self._launch.is_live)

    def _fail(self, error: BaseException) -> int:
        self._interruptible = False
        threads.pin_main_stack(error)
        self._end_if_refused(lambda: threads.stacks_at(error).threads[0].users)
        if self._limit.has_ended:
            if isinstance(error, Exception) and not failures.is_disconnection(error):
                print(*failures.whole_traceback(error), sep="", end="", file=sys.stderr)
                outbox.note(f"Being ended after its last step, the code raised {type(error).__name__}; see its log.")
            outbox.send(Returned("None"))
            return 0
        first, later = failures.unwind(error)
        if isinstance(first, SystemExit) and not self._stopping and not reporting.exit_code(first):
            try:
                self._finish_watching(failed=False)
            except RuntimeError as late:  # of work that was still queued on a GPU
                return self._fail(late.with_traceback(first.__traceback__))
            reporting.report_cleanup(later)
            outbox.send(Returned("None"))
            return 0
        with contextlib.suppress(RecursionError, RuntimeError):  # a deep expression, or a thread that is still at work
            outbox.post(held_tensors.held_at(first))
        is_cut_off = self._expects_stop and failures.is_disconnection(first)
        if self._stopping or is_cut_off or isinstance(first, bdb.BdbQuit):
            outbox.send(Interrupted())
            if self._stopping and not isinstance(first, (KeyboardInterrupt, bdb.BdbQuit)):
                later = [first, *later]
            if self._launch.backend == "nccl":  # whose groups are aborted by a stop
                later = [each for each in later if not failures.is_from_torch_distributed(each)]
            reporting.report_cleanup(later)
            self._finish_watching(failed=True)
            return _STOPPED
        if isinstance(first, MissingName):
            outbox.send(Unsupported(str(first)))
        self._gpus.on_failure(first)
        inspecting = self._launch.pdb and not isinstance(first, SystemExit) and not failures.is_disconnection(first)
        if inspecting:
            outbox.send(Debugging(True))  # before the exception, or the kernel would begin to stop the trial
        if self._launch.sizing:  # its figures can take longer than the kernel waits, once it knows of the failure
            self._finish_watching(failed=True)
        reporting.report(first, self._phase)
        reporting.report_cleanup(later)
        said = failures.whole_traceback(first)
        print(*said[-1:] if failures.is_disconnection(first) else said, sep="", end="", file=sys.stderr)
        if not self._launch.sizing:
            self._finish_watching(failed=True)
        if inspecting:
            debugger.post_mortem(first.__traceback__)
        return next((reporting.exit_code(each) for each in (first, error) if isinstance(each, SystemExit)), 1) or 1

    def _leave(self, code: int) -> NoReturn:
        """Leaves by `os._exit`, since an orderly teardown can deadlock in the process group's destructors."""
        with self._leaving:
            if code == 0:
                self._wait_for_threads()
            if threading.current_thread() is threading.main_thread():  # in another, a sound handler may fail
                reporting.watch_exit_handlers()
            interpreter.run_exit_handlers()
            if not self._stopping:  # or its connection to the store has been broken
                self._gpus.leave()
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            ctypes.CDLL(None).fflush(None)
            outbox.send()
            os._exit(code)

    def _wait_for_threads(self) -> None:
        """Python would wait for ever. Pools and writers get a moment to finish, and an idle loop is left behind."""
        deadline = time.monotonic() + _SECONDS_FOR_THREADS
        interpreter.wind_down_pools()
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
                if thread.is_alive():
                    outbox.note(f"Thread {thread.name!r} was still running at the end. A real job would wait for it.")

    def _on_stop_signal(self, *_: object) -> None:
        # A rank that has lost a peer is in its `finally` blocks already.
        if self._interruptible and not failures.is_disconnection(sys.exc_info()[1]):
            raise KeyboardInterrupt

    def _listen(self) -> None:
        """The side thread."""
        poller = select.poll()
        poller.register(self._pipes.commands, select.POLLIN)
        try:
            while True:
                if poller.poll(self._milliseconds_to_a_beat()):
                    self._obey(wire.loads(wire.Command, wire.read(self._pipes.commands).body))
                elif time.monotonic() > self._must_end_by:
                    self._end_in_place()
                elif self._children and self._children.are_spent:
                    self._children.report(steps.count)
                    outbox.send(ReachedLimit())
                    self._end_in_place("A process that the code started has taken the last step")
                else:
                    self._end_if_refused(threads.of_main)
                    self._pulse.beat()
        except (EOFError, OSError):  # the supervisor is gone
            os.killpg(0, signal.SIGKILL)

    def _milliseconds_to_a_beat(self) -> float | None:
        return pulse.INTERVAL * 1000

    def _obey(self, command: wire.Command) -> None:
        if command.verb == "input":
            debugger.answers.put(command.text)
        elif command.verb == "stacks":
            self._expects_stop |= command.is_last
            self._pulse.beat()
            outbox.send(threads.stacks())
        elif command.verb == "stop" and not self._stopping:
            self._stopping = True
            debugger.stop()
            signal.pthread_kill(threading.main_thread().ident or 0, _STOP_SIGNAL)
            self._see_the_stop_through(command.grace)

    def _see_the_stop_through(self, grace: float) -> None:
        if self._group:
            self._group.sever()
        time.sleep(max(grace - _SECONDS_FOR_EXIT_HANDLERS, 0))
        self._leave(_STOPPED)  # the main thread ignored the signal, or is stuck in native code


def _run_script(spawns: spawning.Spawns, script: targets.Script, *argv: str) -> None:
    try:
        spawns.run(script, argv)
    except SystemExit as leaving:
        reporting.report_early_exit(leaving)
        raise


def warm_up() -> None:
    """In a template: work that every rank would repeat, and that leaves no trace in it."""
    _json.prepare(wire.Launch)
    with contextlib.suppress(MissingName):
        operators.collectives()
    torch_compiler.disable(lambda: None)
    settings.capture()


def main(kind: type[RankProcess], launch: wire.Launch, payload: int, pipes: Pipes, scratch: str) -> NoReturn:
    try:
        kind(launch, pipes, scratch).live(payload)
    except BaseException:  # it must not unwind into the supervisor's frames, which the fork copied
        traceback.print_exc()
    finally:
        os._exit(1)
