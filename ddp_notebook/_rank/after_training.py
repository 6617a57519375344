"""Ends a smoke test where the code after its training would start a program, or connect to another machine."""

import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from torch.utils.data import get_worker_info

from ddp_notebook._code import frames
from ddp_notebook._files import audit, gates, listening
from ddp_notebook._findings import Location
from ddp_notebook._internals import torch_compiler
from ddp_notebook._protocol import outbox
from ddp_notebook._rank.step_limit import StepLimit, StepLimitReached
from ddp_notebook._remote.diversion import is_guarded
from ddp_notebook._stacks import threads
from ddp_notebook._taps.batches import batches

_COMPILERS = ("torch", "triton")
_ASKING_ABOUT_THE_MACHINE = ("platform", "ctypes", "uuid")


class AfterTraining:
    def __init__(self, scratch: str, limit: StepLimit, end_in_place: Callable[[], NoReturn]) -> None:
        self._gate, self._pid = gates.ExitGate(scratch, os.getpid()), os.getpid()
        self._limit, self._end_in_place, self._is_shut = limit, end_in_place, False
        self._gate.set_up()
        hearers: dict[str, Callable[..., object]] = {
            "os.system": lambda command: self._on_program(os.fsdecode(command).split()),
            "subprocess.Popen": lambda path, words, *_: self._on_program(words),
            "os.posix_spawn": lambda path, words, *_: None if _is_from_subprocess() else self._on_program(words),
            "os.exec": lambda path, words, *_: self._on_program(words),
            "socket.getaddrinfo": lambda host, *_: self._on_host(host, connects=False),
            "socket.connect": self._on_connect,
        }
        audit.listen(hearers, torch_compiler.skip_with_callees)

    def shut(self) -> None:
        if not self._is_shut:
            self._is_shut = True
            self._gate.shut()
            if not listening.is_heard:
                outbox.note(
                    "After the training, only Python's own calls could be kept from starting or sending things."
                )

    def notice_refusal(self, where: Callable[[], tuple[Location, ...]]) -> bool:
        """Whether the filter has turned a call down. Whatever the code does after that is our doing."""
        if self._is_shut and not self._limit.has_ended and (what := self._gate.refused):
            _note(what, where())
            return True
        return False

    def _on_program(self, words: Any) -> None:
        if _is_part_of_training():
            self._let_pass("program")
        elif self._is_shut:
            words = [words] if isinstance(words, (str, bytes, os.PathLike)) else list(words)
            command = os.fsdecode(words[2] if words[1:2] == ["-c"] and words[0] == "/bin/sh" else (*words, "")[0])
            self._end(f"start {os.path.basename((*command.split(), 'a program')[0])}")

    def _on_connect(self, link: socket.socket, address: Any) -> None:
        if link.family in (socket.AF_INET, socket.AF_INET6) and link.type == socket.SOCK_STREAM:
            self._on_host(address[0], connects=True)

    def _on_host(self, host: str | bytes | None, *, connects: bool) -> None:
        if not self._is_shut or gates.is_own(name := os.fsdecode(host or "")) or name == os.environ.get("MASTER_ADDR"):
            return
        if not (is_guarded() or _is_part_of_training()):
            self._end(f"connect to {name}")
        elif connects:
            self._let_pass("connection")

    def _let_pass(self, way: gates.Way) -> None:
        if listening.is_heard and not get_worker_info():  # a worker needs no ticket
            self._gate.leave_ticket(way)

    def _end(self, what: str) -> None:
        if os.getpid() != self._pid:  # the filter hears a child, and tells the rank
            if not listening.is_heard:
                self._gate.refuse(what)
                raise PermissionError(f"a smoke test does not {what} after its training")
            return
        is_main = threading.current_thread() is threading.main_thread()
        if self._limit.has_ended:  # in a `finally` block, or an exit handler
            _note(what, frames.users(), "On its way out")
            raise StepLimitReached("the smoke test has ended")
        _note(what, frames.users() or threads.of_main())
        self._limit.end() if is_main else self._end_in_place()


def _note(what: str, stack: tuple[Location, ...], when: str = "After its training") -> None:
    where = f" at {stack[-1]}" if stack else ""
    outbox.note(f"{when}, the code was about to {what}{where}. That was not done, and the smoke test ended there.")


def _is_from_subprocess() -> bool:
    return next(frames.callers()).f_globals.get("__name__") == "subprocess"


def _is_part_of_training() -> bool:
    """Reading data is, and so are compiling and what a library runs when it is imported."""
    if batches.current or get_worker_info():
        return True
    is_innermost = True
    for frame in frames.callers():
        if frames.runs_users_code(frame):
            break
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in ("importlib", *_ASKING_ABOUT_THE_MACHINE) or (is_innermost and package in _COMPILERS):
            return True
        is_innermost &= package in sys.stdlib_module_names
    return False
