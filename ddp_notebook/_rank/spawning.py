"""Runs a script that starts its own ranks. The trial's ranks stand in for the processes that it would start.

Rank 0 runs the script, so what comes before and after the launch happens once. At `mp.spawn` it sends the function
and its arguments to the others as spawn would, takes the first part itself, and goes on when all have returned.
"""

import collections
import io
import math
import multiprocessing
import multiprocessing.process
import os
import pickle
import sys
import time
import types
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn

import cloudpickle
import torch
import torch.distributed as dist

from ddp_notebook._code import frames, syntax
from ddp_notebook._findings import Finding
from ddp_notebook._internals import processes
from ddp_notebook._payload import seeds
from ddp_notebook._payload.targets import Script
from ddp_notebook._protocol import outbox, state, wire
from ddp_notebook._protocol.events import Found, WantsRanks
from ddp_notebook._rank.group import DefaultGroup
from ddp_notebook._stacks import reporting
from ddp_notebook._taps import listeners

Part = tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]
_RUN_THE_SCRIPT, _END = "script", "end"
_OWN_VARIABLES = ("RANK", "LOCAL_RANK", "ROLE_RANK")
_SECONDS_HELD_BACK = 10.0  # in a script that also knows torchrun's variables, and so may not be about to spawn


class _SpawnedJob(NamedTuple):
    parts: list[bytes]
    is_forked: bool
    environment: dict[str, str]
    folder: str
    path: list[str]
    key: bytes  # multiprocessing's, which guards the descriptors of tensors and queues
    states: state.States


class Spawns:
    def __init__(
        self,
        launch: wire.Launch,
        group: DefaultGroup,
        scratch: str,
        wait: Callable[[Callable[[], object]], None],
        fail: Callable[[BaseException], NoReturn],
    ) -> None:
        """`wait` runs the wait for the other ranks. `fail` ends the rank, past any handler of the script's."""
        self._launch, self._group, self._scratch, self._wait, self._fail = (
            launch,
            group,
            scratch,
            wait,
            fail,
        )
        self._jobs, self._in_part, self._is_importing, self._is_refused = 0, False, False, False
        self._started: list[Any] = []
        self._running = launch.sizing.ranks if launch.sizing else range(group.size)
        self._imported_with: state.States | None = None

    def run(self, script: Script, argv: Sequence[str]) -> None:
        self._script, self._argv = script, argv
        listeners.wrap("torch.multiprocessing.spawn:start_processes", self._on_spawn)
        listeners.wrap((multiprocessing.process.BaseProcess, "start"), self._on_start)
        self._group.before_init = self._on_init
        if syntax.starts_processes(script.text):
            self._group.rendezvous.hear_of_variables()
        if self._group.rank and syntax.starts_processes(script.text):
            order = self._await(f"order {self._jobs}", _SECONDS_HELD_BACK if "RANK" in script.text else math.inf)
            if order not in (None, _RUN_THE_SCRIPT):
                return self._serve()
        try:
            script(*argv)
            if self._started:
                self._ask_for(len(self._started))
        except _Served:
            pass
        finally:
            if not self._group.rank and outbox.is_open():
                self._group.store.set(
                    f"order {self._jobs}", _END if self._jobs or self._is_refused else _RUN_THE_SCRIPT
                )
        return None

    def _is_launching(self) -> bool:
        """Processes that a rank starts once it is in a group are its helpers."""
        if self._is_importing:
            raise RuntimeError(
                "Each spawned process imports the script, and would start processes in its turn. Put this line under "
                '`if __name__ == "__main__":`.'
            )
        return outbox.is_open() and not self._in_part and (self._jobs > 0 or not self._group.was_joined)

    def _on_init(self, world_size: int | None) -> None:
        self._group.rendezvous.is_spawned = self._in_part and syntax.starts_processes(self._script.text)
        if self._started and not self._in_part:
            self._refuse(
                "The script is itself one of the ranks that it starts, and a trial cannot stand in for those.",
                "Start every rank with torch.multiprocessing.spawn.",
            )
        if not self._in_part and not self._group.rank and not self._jobs:
            self._group.store.set("order 0", _RUN_THE_SCRIPT)
        elif self._in_part and world_size not in (None, -1, self._group.size):
            self._ask_for(world_size or 0)

    def _on_spawn(
        self,
        original: Callable[..., Any],
        fn: Callable[..., object],
        args: Sequence[Any] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> Any:
        if not self._is_launching() or nprocs < 1:
            return original(fn, args, nprocs, join, daemon, start_method)
        self._start([(fn, (rank, *args), {}) for rank in range(nprocs)], start_method == "fork")
        return None if join else torch.multiprocessing.ProcessContext([], [])

    def _on_start(self, original: Callable[..., None], process: Any) -> None:
        """For `Process(target=...)` in a loop. They run together, once there is one for each rank."""
        target, args, kwargs = processes.work_of(process)
        if not _joins_a_group(target, *args, *kwargs.values()) or not self._is_launching():
            return original(process)
        self._started.append(process)
        processes.pretend_started(process, lambda: self._ask_for(len(self._started)) if self._started else None)
        if len(self._started) == self._group.size:
            started, self._started = self._started, []
            self._start([processes.work_of(each) for each in started], processes.start_method(process) == "fork")
        return None

    def _start(self, parts: list[Part], is_forked: bool) -> None:
        if self._group.rank:  # it has run the script this far too, and takes its part from rank 0 all the same
            self._serve()
            raise _Served
        if len(parts) != self._group.size or self._launch.torchrun or self._launch.played_nodes > 1:
            self._ask_for(len(parts))
        packed = [self._pack(part, is_forked) for part in parts[is_forked:]]
        environment = {name: value for name, value in os.environ.items() if name not in _OWN_VARIABLES}
        key, states = bytes(multiprocessing.current_process().authkey), seeds.capture()
        job = _SpawnedJob([b""] * is_forked + packed, is_forked, environment, os.getcwd(), sys.path, key, states)
        with (file := Path(self._scratch, f"job-{self._jobs}")).open("xb") as new:  # no probe takes that for a race
            pickle.dump(job, new)
        self._group.store.set(f"order {self._jobs}", str(file))
        self._take_part(job, parts[0] if is_forked else None)

    def _ask_for(self, ranks: int) -> NoReturn:
        outbox.send(WantsRanks(ranks, frames.users()))
        while True:  # the trial starts again, or is refused
            time.sleep(60)

    def _refuse(self, message: str, fix: str) -> NoReturn:
        outbox.send(Found(Finding("undecided", "warning", message, fix, locations=frames.users()[::-1])))
        self._is_refused = True
        raise _Served

    def _pack(self, part: Part, is_forked: bool) -> bytes:
        with processes.as_if_spawning():
            if not is_forked:
                return bytes(ForkingPickler.dumps(part))
            file = io.BytesIO()
            try:
                _ForFork(file).dump(part)
            except Exception as error:  # the user's reducers ran
                self._refuse(
                    f"The script forks its ranks, and a trial's ranks cannot inherit what it gives them: {error}",
                    'Start them with torch.multiprocessing.spawn, and make queues and locks with get_context("spawn").',
                )
            return file.getvalue()

    def _serve(self) -> None:
        while (order := self._await(f"order {self._jobs}")) not in (None, _END, _RUN_THE_SCRIPT):
            job: _SpawnedJob = pickle.loads(Path(str(order)).read_bytes())
            os.environ.update(job.environment)
            os.chdir(job.folder)
            multiprocessing.current_process().authkey = job.key
            self._take_part(job, None)

    def _take_part(self, job: _SpawnedJob, own: Part | None) -> None:
        number, self._jobs, self._in_part = self._jobs, self._jobs + 1, True
        parent = sys.modules["__main__"]
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # the script's own rendezvous, as for RPC, has no agent
        try:
            if not job.is_forked:
                self._import_the_script()
            sys.path[:] = job.path
            self._seed(job, number)
            function, args, kwargs = own or pickle.loads(job.parts[self._group.rank])
            with frames.from_here():
                function(*args, **kwargs)
        except SystemExit as error:
            if reporting.exit_code(error):
                self._fail(error)
            reporting.report_early_exit(error)
        except Exception as error:  # the user's code ran
            self._fail(error)
        self._wait(lambda: self._await_the_others(number))
        if dist.is_initialized():
            dist.destroy_process_group()
        self._in_part = False
        sys.modules["__main__"] = sys.modules["__mp_main__"] = parent

    def _import_the_script(self) -> None:
        """A spawned process has none of what its parent made under the main guard, so neither has rank 0's part."""
        sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
        self._is_importing = True
        with frames.from_here():
            self._script(*self._argv, name="__mp_main__")
        self._is_importing = False

    def _seed(self, job: _SpawnedJob, number: int) -> None:
        """A spawned process has the seeds that importing the script sets, and none from under its main guard."""
        start, states = self._launch.start, job.states
        if not job.is_forked and len(self._running) > 1:
            if self._group.rank == self._running[1]:
                self._imported_with = self._imported_with or seeds.capture()
                self._group.store.set(f"seeds {number}", wire.dumps(self._imported_with).decode())
            states = wire.loads(state.States, str(self._await(f"seeds {number}")).encode())
        seeds.apply(state.Start(start.entropy + number + 1, states), self._group.rank)

    def _await_the_others(self, number: int) -> None:
        if self._group.store.add(f"returned {number}", 1) == len(self._running):
            self._group.store.set(f"over {number}", "yes")
        self._await(f"over {number}")

    def _await(self, key: str, seconds: float = math.inf) -> str | None:
        """It polls, since a wait inside the store would not hear the signal that stops a rank."""
        deadline = time.monotonic() + seconds
        while not self._group.store.check([key]):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.02)
        return self._group.store.get(key).decode()


class _Served(BaseException):
    """Ends the script on a rank that has nothing more to do in it."""


class _ForFork(cloudpickle.Pickler):  # type: ignore[misc]
    """A forked process inherits lambdas, and what was defined under the main guard."""

    dispatch_table: ClassVar = collections.ChainMap(processes.reducers(), cloudpickle.Pickler.dispatch_table)


def _joins_a_group(*given: object) -> bool:
    """Whether a function among these, or one of the user's that it names, names `init_process_group`."""
    waiting, seen = list(given), set()
    while waiting:
        function = waiting.pop()
        if isinstance(function, types.FunctionType) and function not in seen:
            seen.add(function)
            if "init_process_group" in function.__code__.co_names:
                return True
            if frames.is_users(function.__code__.co_filename):
                waiting += map(function.__globals__.get, function.__code__.co_names)
    return False
