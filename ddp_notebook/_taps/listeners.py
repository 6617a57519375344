"""Connects listeners to the signals of taps, and keeps a listener's own failure away from the user's training."""

import bisect
import contextlib
import functools
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import torch

from ddp_notebook._internals import names, patching, torch_compiler, torch_cuda
from ddp_notebook._internals.lookup import MissingName, Name
from ddp_notebook._protocol import outbox

P = ParamSpec("P")
R = TypeVar("R")
L = TypeVar("L", bound="Listener")
Hearer = tuple["Listener", Callable[..., object]]
Hearers = tuple[Hearer, ...]
_started: list["Listener"] = []
_unprofiled_threads: set[int] = set()
_is_steady = False
_profiler, _IS_PROFILING = vars(torch.autograd.profiler), names.IS_PROFILING.attribute


class Listener:
    """Its methods that are marked with a signal's `hear` are called from `start` on, until it stands down.

    One that raises stands down, and says so. Whatever rests on it follows, since half a picture makes false alarms.
    """

    name: str
    needs: tuple[Name, ...] = ()
    sees_pretend_gpus = False  # as the user's code does; otherwise it sees where tensors really are
    works_in_children = False
    is_up = False
    number = 0  # its place among those that have started

    def install(self) -> None:
        """Called once, when it starts."""

    def rests_on(self) -> list["Listener"]:
        return [each.source for each, _ in self._hearings()]

    def start(self: L) -> L:
        if self not in _started:
            for other in (below := self.rests_on()):
                other.start()
            _started.append(self)
            self.is_up, self._below, self.number = True, below, len(_started)
            self.wake()
            if fallen := next((other for other in below if not other.is_up), None):
                self._fall_with(fallen)
            self.guarded(self._install)()
        return self

    def rest(self, *but: "Signal[Any]") -> None:
        """It has seen enough, and hears only these signals until it is woken."""
        for each, method in self._hearings():
            if each not in but:
                each.remove(self, method)

    def wake(self) -> None:
        for each, method in self._hearings() if self.is_up else ():
            each.add(self, method)

    def guarded(self, function: Callable[P, R]) -> Callable[P, R | None]:
        """For code of its own that is called by other means than a signal."""

        def guard(*args: Any, **kwargs: Any) -> R | None:
            if self.is_up:
                try:
                    if not (names.HAS_MODES.value() or _profiler.get(_IS_PROFILING)):
                        return function(*args, **kwargs)
                    with self._apart():
                        return function(*args, **kwargs)
                except Exception as error:
                    self.fail(error)
            return None

        return cast(Callable[P, R | None], torch_compiler.skip_with_callees(guard))

    def fail(self, error: Exception) -> None:
        if _is_from_a_signal_handler(error) or _is_from_an_earlier_kernel(error):
            raise error
        self.stand_down(str(error) if isinstance(error, MissingName) else f"{type(error).__name__}: {error!s:.200}")

    def stand_down(self, reason: str) -> None:
        if self.is_up:
            self.say_why_down(reason)
            self._fall()

    def say_why_down(self, reason: str) -> None:
        outbox.unwatched(f"The {self.name} check was switched off: {reason}.")

    def _install(self) -> None:
        for name in self.needs:
            name.require()
        self.install()

    def _fall_with(self, fallen: "Listener") -> None:
        self.stand_down(f"it needs the {fallen.name} {'tracking' if isinstance(fallen, Tap) else 'check'}")

    def _fall(self) -> None:
        self._disconnect()
        for other in _started:
            if self in other._below:
                other._fall_with(self)

    def _disconnect(self) -> None:
        self.is_up = False
        self.rest()

    def _hearings(self) -> list[tuple["Signal[Any]", Callable[..., object]]]:
        return [(each, getattr(self, name)) for each, name in _marked(cast(type, type(self)))]

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """Past every function mode, and out of the user's profile."""
        thread = threading.get_ident()
        with contextlib.ExitStack() as stack:
            if not self.sees_pretend_gpus:
                stack.enter_context(torch_cuda.without_modes())
            if _profiler.get(_IS_PROFILING) and thread not in _unprofiled_threads:
                names.RECORD_OPERATORS.value(False)
                _unprofiled_threads.add(thread)
                stack.callback(names.RECORD_OPERATORS.value, True)
                stack.callback(_unprofiled_threads.discard, thread)
            yield


class Tap(Listener):
    """It starts with its first listener, so what nobody listens for is not patched."""

    def say_why_down(self, reason: str) -> None:
        outbox.unwatched(f"The {self.name} tracking was switched off: {reason}.")


class Signal(Generic[P]):
    def __init__(self, source: Listener) -> None:
        self.source = source
        self._all: Hearers = ()  # in the order in which they started
        self._steady: Hearers = ()

    def add(self, listener: Listener, method: Callable[..., object]) -> None:
        if (pair := (listener, method)) not in self._all:
            self._all = _with(self._all, pair)
            self._steady = self._steady if hasattr(method, "is_for_close_looks") else _with(self._steady, pair)

    def remove(self, listener: Listener, method: Callable[..., object]) -> None:
        is_other = (listener, method).__ne__
        self._all, self._steady = tuple(filter(is_other, self._all)), tuple(filter(is_other, self._steady))

    def hear(self, method: Callable[Concatenate[L, P], R]) -> Callable[Concatenate[L, P], R]:
        vars(method).setdefault("signals", []).append(self)
        return method

    def hear_closely(self, method: Callable[Concatenate[L, P], R]) -> Callable[Concatenate[L, P], R]:
        """For a method that has nothing to do in the steady steps, which lie between the close looks."""
        vars(method)["is_for_close_looks"] = True
        return self.hear(method)

    @torch_compiler.skip_with_callees
    def send(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not (hearers := self._steady if _is_steady else self._all):
            return
        is_plain = not (names.HAS_MODES.value() or _profiler.get(_IS_PROFILING))
        for listener, hear in hearers:
            try:
                if is_plain:
                    hear(*args)
                else:
                    with listener._apart():
                        hear(*args)
            except Exception as error:
                listener.fail(error)


def be_steady(is_steady: bool) -> None:
    global _is_steady
    _is_steady = is_steady


def the(kind: type[L]) -> L:
    """The one of its kind in this process, started."""
    found = next((each for each in _started if type(each) is kind), None)
    return kind().start() if found is None else found


def wrap(target: patching.Target, around: patching.Around) -> patching.Patch:
    """Neither `around` nor the function is compiled: torch.compile breaks its graph there."""
    return patching.wrap(target, around, finish=torch_compiler.disable)


def _with(hearers: Hearers, new: Hearer) -> Hearers:
    at = bisect.bisect(hearers, new[0].number, key=lambda pair: pair[0].number)
    return *hearers[:at], new, *hearers[at:]


@functools.cache
def _marked(kind: type) -> list[tuple[Signal[Any], str]]:
    methods = {name: method for base in reversed(kind.__mro__) for name, method in vars(base).items()}
    return [(each, name) for name, method in methods.items() for each in getattr(method, "signals", ())]


def _is_from_a_signal_handler(error: Exception) -> bool:
    """Such an error only happened to strike during a probe, and is meant for the user's code."""
    handlers = {id(getattr(signal.getsignal(number), "__code__", None)) for number in signal.valid_signals()}
    return any(id(frame.f_code) in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_from_an_earlier_kernel(error: Exception) -> bool:
    """A GPU reports a failed kernel to whoever next talks to it."""
    return isinstance(error, RuntimeError) and str(error).startswith("CUDA error") and "out of memory" not in str(error)


def _leave_the_child_alone() -> None:
    for listener in _started:
        if not listener.works_in_children:
            listener._disconnect()


os.register_at_fork(after_in_child=_leave_the_child_alone)
