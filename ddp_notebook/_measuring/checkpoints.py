"""Catches the files of an unbroken run just after it has saved, and starts a resumed run on them.

Every way of saving changes files, and the guard hears that. A checkpoint is a file that holds the weights' own bytes.
"""

import concurrent.futures
import contextlib
import math
import mmap
import os
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._files.journal import PathState
from ddp_notebook._internals import patching, torch_cuda, torch_sharding
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._measuring import carrying, weights
from ddp_notebook._measuring.log import Measurer, StepLog
from ddp_notebook._measuring.progress import ProgressMeasurer
from ddp_notebook._protocol.measures import CaughtSave
from ddp_notebook._taps.files import files
from ddp_notebook._taps.steps import steps

_SECONDS_FOR_SAVES = 30.0  # that go on in the background
_SECONDS_FOR_RANKS = 2 * _SECONDS_FOR_SAVES
_MARKED = 4  # numbers in a row, by which a tensor is known in a file


class _AtTheBreak(Measurer):
    def __init__(self, log: StepLog, progress: ProgressMeasurer) -> None:
        super().__init__(log)
        self._progress = progress

    def _arrive(self, name: str) -> None:
        self._log.write(f"{carrying.store().name}-{name}", b"")  # a trial may be started twice

    def _wait(self, name: str, ranks: range = range(1), seconds: float = math.inf) -> bool:
        """Through files, since a collective of ours would come between the program's."""
        deadline = time.monotonic() + seconds
        while not all(self._measure.file(f"{carrying.store().name}-{name}", rank).exists() for rank in ranks):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def _caught(self) -> CaughtSave | None:
        return next(self._measure.read("save", role="unbroken"), None)


class SaveWatcher(_AtTheBreak):
    """After each step it looks at what was written before that step, while all ranks stand still.

    Weights that were cast or compressed are not recognised. So until some are, it keeps the largest write as a guess.
    """

    def __init__(self, log: StepLog, progress: ProgressMeasurer) -> None:
        super().__init__(log, progress)
        self._ranks = range(int(os.environ["WORLD_SIZE"]))
        self._states: dict[str, PathState] = {}
        self._marks: list[bytes] = []
        self._guessed = 0  # bytes
        self._joins: list[Callable[[float], object]] = []
        self._patches = contextlib.ExitStack()

    @steps.before.hear
    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if steps.is_first(optimizer) and not steps.is_nested and not self._log.rank:
            self._marks = _marks(optimizer) if steps.count >= self._measure.break_at else []

    @steps.counted.hear
    def _after_step(self) -> None:
        if steps.count == self._measure.break_at:
            self._patches.enter_context(patching.wrap((threading.Thread, "start"), self._on_thread))
            self._patches.enter_context(patching.wrap((concurrent.futures.ThreadPoolExecutor, "submit"), self._on_work))
        if steps.count < self._measure.break_at:
            return
        deadline = time.monotonic() + _SECONDS_FOR_SAVES
        while self._joins:
            self._joins.pop()(max(deadline - time.monotonic(), 0))
        self._arrive(f"step-{steps.count}")
        try:
            if not self._wait(f"step-{steps.count}", self._ranks, _SECONDS_FOR_RANKS):
                self._log.cut(f"not all ranks took step {steps.count:,}")
                return
            if not self._log.rank:
                self._look()
        finally:
            self._arrive(f"looked-{steps.count}")
        self._wait(f"looked-{steps.count}")
        if (caught := self._caught()) and caught.step == steps.count - 1:
            self._progress.write_forecast()
            if caught.is_sure:
                self._patches.close()
                self.rest()

    def _on_thread(self, original: Callable[..., None], thread: threading.Thread) -> None:
        original(thread)
        if not thread.daemon:
            self._joins.append(thread.join)

    def _on_work(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In place of the pool's threads, which never end."""
        known, future = len(self._joins), original(*args, **kwargs)
        self._joins[known:] = [lambda seconds: concurrent.futures.wait([future], seconds)]
        return future

    def _look(self) -> None:
        earlier, self._states = self._states, carrying.changed()
        if steps.count == self._measure.break_at:
            return
        if self._measure.file("checkpoint").exists():  # a Trainer was asked to save there
            self._keep(CaughtSave(self._measure.break_at, (), True, {}))
            return
        new = {p: now.size for p, now in self._states.items() if now.size and now != earlier.get(p)}
        saved = sorted(new, key=lambda path: -new[path])
        holder = next((path for path in saved if _holds(path, self._marks)), None)
        if holder or sum(new.values()) > 2 * self._guessed:
            self._guessed = sum(new.values())
            saved.sort(key=lambda path: path != holder)
            self._keep(CaughtSave(steps.count - 1, tuple(saved), bool(holder), self._states))

    def _keep(self, save: CaughtSave) -> None:
        self._measure.file("save").unlink(missing_ok=True)
        carrying.pack(save.files, self._measure.file("files"))
        self._log.write("save", pickle.dumps(save))


class SaveRestorer(_AtTheBreak):
    """It remarks if the checkpoint is `read` before the first step."""

    _unread: frozenset[str] = frozenset()

    def install(self) -> None:
        save = self._caught()
        assert save
        try:
            if not self._log.rank:
                carrying.unpack(save.files, self._measure.file("files", role="unbroken"))
                binary = [path for path in save.paths if _holds(path, [b"\0"], 2**16)]  # logs are read for other ends
                for path in binary:
                    os.utime(path, ns=(0, save.files[path].modified))
                self._log.write("restored", pickle.dumps(binary))
        finally:
            self._arrive("ready")
        self._wait("ready")
        self._unread = frozenset(next(self._measure.read("restored"), ()))

    @files.opening.hear
    def _on_open(self, path: Any, mode: str | None, flags: int) -> None:
        is_named = isinstance(path, (str, bytes, os.PathLike)) and not flags & os.O_WRONLY
        if is_named and "\0" not in (name := os.fsdecode(path)) and os.path.realpath(name) in self._unread:
            self._log.remark("read", name)

    @steps.counted.hear
    def _after_step(self) -> None:
        self.rest()
        self._progress.write_forecast()
        for path in self._unread:  # native code, as that of safetensors, shows only in the time of access
            if os.path.exists(path) and os.stat(path).st_atime_ns:
                self._log.remark("read", path)


def _marks(optimizer: torch.optim.Optimizer) -> list[bytes]:
    """Of two tensors, since one may be stored in another order."""
    marks = []
    with torch_cuda.without_modes():
        for parameter in weights.parameters(optimizer):
            part = torch_sharding.local(parameter).detach()
            if is_plain(part) and part.is_contiguous() and part.numel() and part.untyped_storage().nbytes():
                mark = bytes(part.view(-1)[:_MARKED].cpu().clone().view(torch.uint8).tolist())
                marks += [mark] * (len(set(mark)) > _MARKED)  # zeros and ones are in any file
            if len(marks) == 2:
                break
    return marks


def _holds(path: str, marks: list[bytes], within: int = 2**62) -> bool:
    with (
        contextlib.suppress(OSError, ValueError),  # it may be gone, or empty
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return any(content.find(mark, 0, within) >= 0 for mark in marks)
    return False
