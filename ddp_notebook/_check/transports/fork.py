"""The `fork` transport. Nothing is serialized, so it looks for what a child inherits in a broken state."""

import io
import os
import socket
import sys
import threading
import time
import types
from typing import Any, NamedTuple

import psutil

from ddp_notebook._check.child import isolation
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.survey import SendFault, Visit
from ddp_notebook._check.transports import base
from ddp_notebook._internals import torch_pickling

_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())
_CUDA_ERROR = "RuntimeError: Cannot re-initialize CUDA in forked subprocess"
_PROBE_SECONDS = 3.0
_SLEEPS_THAT_PROVE_A_HANG = 20


class _Kernel(NamedTuple):
    """What a fork erases, so it is read beforehand."""

    threads: frozenset[int]
    cuda: bool
    torch_hangs: bool


_SNIPPET = """\
import operator

import torch.multiprocessing

torch.multiprocessing.start_processes(operator.is_, args=({obj},), nprocs=1, start_method="fork")"""


class Fork(base.Transport):
    name = "fork"
    snippet = _SNIPPET
    caveat = "A fault of fork shows only when the child uses what is named in the findings."

    @classmethod
    def prepare(cls, root: object) -> _Kernel:
        others = frozenset(id(thread) for thread in threading.enumerate() if thread is not threading.current_thread())
        return _Kernel(others, torch_pickling.cuda_is_initialised(), _parallel_torch_hangs())

    def send(self, obj: object) -> None:
        kernel: _Kernel = self.kernel_state
        if not hasattr(os, "fork"):
            self.survey.overall.append(SendFault("unavailable", "This platform cannot fork. Check spawn instead."))
        if kernel.cuda or torch_pickling.is_bad_cuda_fork():
            self.survey.overall.append(SendFault("cuda-initialised", _CUDA_ERROR))
        if kernel.torch_hangs:
            self.survey.overall.append(SendFault("torch-threads", ""))
        pending = [obj]
        while pending:
            part = pending.pop()
            if type(part) not in self.atoms and id(part) not in self.visits:
                visit = self.visits[id(part)] = Visit(part)
                self.watch.leave(self.watch.enter())
                if not self.skip_bulk(visit) and type(part) not in self.containers:
                    visit.fault = self._hazard(part, kernel)
                    visit.parts = () if visit.fault else _inherited(part)
                pending += visit.contents()

    def takes_class(self, kind: type) -> bool:
        return definitions.is_users(kind) or kind is types.SimpleNamespace

    def _hazard(self, obj: Any, kernel: _Kernel) -> SendFault | None:
        if torch_pickling.is_tensor(obj):
            return SendFault("cuda-tensor", _CUDA_ERROR) if torch_pickling.facts(obj)[2] == "cuda" else None
        if type(obj) in (_LOCK, _RLOCK):
            if not obj.acquire(blocking=False):
                return SendFault("held-lock", "")
            obj.release()
        elif id(obj) in kernel.threads:
            return SendFault("started-threads", "")
        elif handle := _handle(obj):
            return SendFault("shared-handle", "", detail=handle)
        return None


def _inherited(obj: Any) -> list[Any]:
    """Its parts, without wandering from them into all of the interpreter."""
    if anatomy.is_a(obj, (types.ModuleType, threading.Thread)) or anatomy.is_from(obj, "logging", "Logger"):
        return []
    if definitions.is_definition(obj) and not definitions.is_users(obj):
        return []
    if anatomy.is_from(obj, "multiprocessing.queues", "Queue") or anatomy.is_from(obj, "logging", "Handler"):
        return []  # made for this: they renew their locks and threads in a child
    # The locks that threads are waiting on stay behind with those threads.
    parts = [value for step, value in anatomy.parts(obj) if step.attribute != "_waiters"]
    return [*parts, type(obj)] if definitions.is_users(type(obj)) else parts


def _handle(obj: Any) -> str:
    """What kind of open handle this is, if it is one."""
    kind = type(obj)
    try:
        if issubclass(kind, (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)):
            standard = obj in (sys.stdout, sys.stderr, sys.stdin) or obj.name == os.devnull
            return "file" if not standard and obj.fileno() > 2 else ""
        if issubclass(kind, socket.socket):
            return "socket" if obj.fileno() >= 0 else ""
        if anatomy.is_from(obj, "h5py", "HLObject"):
            return "HDF5 file" if obj.id.valid else ""
        if not definitions.is_users(kind) and all(anatomy.lookup(kind, name) for name in ("cursor", "commit", "close")):
            if anatomy.is_from(obj, "sqlite3", "Connection"):
                obj.total_changes  # noqa: B018 (raises once it is closed)
            return "database connection"
    except Exception:  # closed, or not backed by a descriptor
        return ""
    return ""


def _parallel_torch_hangs() -> bool:
    """Try it: once OpenMP has started its threads, a child's first parallel operation waits for them for ever."""
    torch = sys.modules.get("torch")
    if torch is None or torch.get_num_threads() == 1:
        return False
    try:
        pid = isolation.fork()
    except isolation.NoFork:
        return False
    if not pid:
        try:
            torch.ones(1 << 18, device="cpu").add_(1)
        finally:
            os._exit(0)
    try:
        child, sleeps, deadline = psutil.Process(pid), 0, time.monotonic() + _PROBE_SECONDS
        while sleeps < _SLEEPS_THAT_PROVE_A_HANG and time.monotonic() < deadline:
            if (status := child.status()) == psutil.STATUS_ZOMBIE:
                return False
            sleeps = sleeps + 1 if status == psutil.STATUS_SLEEPING else 0
            time.sleep(0.01)
    except psutil.Error:
        return False
    finally:
        isolation.end(pid)
    return True
