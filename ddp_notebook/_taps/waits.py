"""Knows when the main thread cannot go on until a collective completes. Entering one is not enough: it may be async."""

import collections
import functools
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch.distributed as dist

from ddp_notebook._code import frames, sources
from ddp_notebook._internals import names, torch_distributed
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Awaited, GaveUp
from ddp_notebook._taps import listeners, routes
from ddp_notebook._taps.listeners import Tap

R = TypeVar("R")
_MAX_IN_FLIGHT = 64
_RETURNS_WORK = re.compile(r"-> \S*Work$", re.MULTILINE)  # in the signatures that pybind11 writes


class WaitTap(Tap):
    name = "wait"
    needs = (names.GRAPH_TASK_ID, names.QUEUE_CALLBACK, names.RUN_BACKWARD)

    def __init__(self) -> None:
        self.seconds = 0.0  # that the main thread has spent waiting
        self._main = threading.main_thread().ident
        self._callers: set[int] = set()
        self._latest: dict[int, CallId] = {}  # by thread, until the Work that it made is returned
        self._works: weakref.WeakKeyDictionary[object, CallId] = weakref.WeakKeyDictionary()
        self._unheeded: weakref.ref[object] | None = None  # the latest Work, until any is waited for or asked
        self._waiting: CallId | None = None
        self._native: tuple[CallId, int, int, int] | None = None  # with the thread, frame and instruction that made it
        self._holding: collections.deque[CallId] = collections.deque(maxlen=_MAX_IN_FLIGHT)
        self._reducing: CallId | None = None
        self._finalizing = False

    def install(self) -> None:
        listeners.wrap((dist.Work, "wait"), self._on_wait)
        for name in ("get_future", "is_completed"):
            listeners.wrap((dist.Work, name), self._on_asking)
        listeners.wrap(names.DDP_BROADCAST, self._on_buffers)
        for name, method in list(vars(dist.ProcessGroup).items()):
            if _RETURNS_WORK.search(getattr(method, "__doc__", None) or ""):
                listeners.wrap((dist.ProcessGroup, name), self._on_method)

    @property
    def is_latest_abandoned(self) -> bool:
        """Nothing can learn any more when the latest collective is done."""
        return self._unheeded is not None and self._unheeded() is None

    @property
    def is_latest_unheeded(self) -> bool:
        """Nothing has asked yet whether it is done."""
        return self._unheeded is not None

    def entered(self, call_id: CallId, caller: FrameType, *, holds_the_gpu: bool = False) -> None:
        """`caller` is the innermost frame that is not ours."""
        thread = threading.get_ident()
        self._callers.add(thread)
        self._latest[thread], self._unheeded = call_id, None
        if holds_the_gpu:
            self._holding.append(call_id)
        if torch_distributed.runs_the_engine(caller) and torch_distributed.in_backward():
            # DDP queues its wait after its last bucket's all-reduce, so this callback runs just before it.
            self._reducing, self._finalizing = call_id, False
            torch_distributed.after_backward(self._before_finalize)
        elif self._acts_for_main():
            self._native, self._finalizing = (call_id, thread, id(caller), caller.f_lasti), False

    def wait(self, call_id: CallId | None, function: Callable[[], R], *, gives_up: bool = False) -> R:
        """`function` blocks until the collective is done. One that `gives_up` ends by itself, so it proves nothing."""
        if not self._acts_for_main():
            return function()
        start, self._waiting = time.perf_counter(), None if gives_up else call_id
        try:
            return function()
        except RuntimeError:
            if gives_up and call_id:
                outbox.send(GaveUp(call_id))
            raise
        finally:
            self._waiting = None
            self.seconds += time.perf_counter() - start

    def blocked(self, top: FrameType) -> CallId | None:
        """Called from the side thread, with the main thread's innermost frame."""
        if waiting := self._waiting:
            return waiting
        if self._finalizing and torch_distributed.runs_the_engine(top):
            return self._reducing
        if not (native := self._native):
            return None
        caller = top if native[1] == self._main else frames.of_other_threads().get(native[1])
        return native[0] if caller and native[2:] == (id(caller), caller.f_lasti) else None

    def other_threads_may_call(self) -> bool:
        tops = frames.of_other_threads()
        return any(
            thread.ident in self._callers
            or isinstance(thread, threading.Timer)
            or any(sources.is_users(frame.f_code.co_filename) for frame in frames.outward(tops.get(thread.ident or 0)))
            for thread in threading.enumerate()
            if thread.ident != self._main and type(thread).__name__ != "_DummyThread"
        )

    def _on_method(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        self._latest.pop(thread, None)
        work = original(*args, **kwargs)
        call_id = self._latest.pop(thread, None)
        if call_id and work is not None:
            self._works[work] = call_id
            self._unheeded = weakref.ref(work) if type(work) is dist.Work else None
        if self._acts_for_main():
            self._native = None
        return work

    def _on_asking(self, original: Callable[..., Any], work: Any) -> Any:
        self._unheeded = None
        return original(work)

    def _on_wait(self, original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        self._unheeded = None
        call_id, gives_up = self._works.get(work), any((*args, *kwargs.values()))
        if self._holding and not gives_up:
            self._make_the_gpu_wait(call_id)
        return self.wait(call_id, functools.partial(original, work, *args, **kwargs), gives_up=gives_up)

    def _on_buffers(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            self.seconds += time.perf_counter() - start

    def _make_the_gpu_wait(self, call_id: CallId | None) -> None:
        if call_id and call_id in self._holding and routes.on_default_stream():
            outbox.post(Awaited(call_id))

    def _acts_for_main(self) -> bool:
        """For a GPU, autograd runs in a thread of its own while the main one waits."""
        return threading.get_ident() == self._main or (
            torch_distributed.in_backward() and frames.is_native(sys._getframe())
        )

    def _before_finalize(self) -> None:
        if not self._finalizing:
            self._finalizing, start = True, time.perf_counter()
            self._make_the_gpu_wait(self._reducing)

            def after_finalize() -> None:
                self._finalizing = False
                self.seconds += time.perf_counter() - start

            torch_distributed.after_backward(after_finalize)


waits = WaitTap()
