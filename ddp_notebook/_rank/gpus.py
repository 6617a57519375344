"""Gives a rank its GPUs: none, pretend ones, or real ones."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ddp_notebook import _frameworks
from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.needs_cuda import NeedsCuda
from ddp_notebook._internals import torch_cuda, wrapping
from ddp_notebook._pretend_gpus import ranks
from ddp_notebook._probes import seams
from ddp_notebook._protocol import demands, outbox
from ddp_notebook._protocol.events import Failure, LookedForGpus, WantsGpus
from ddp_notebook._protocol.wire import Launch
from ddp_notebook._stacks import failures

_CPU = torch.device("cpu")
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def provide(launch: Launch) -> "Gpus":
    """Call it before the probes are installed, which must see what the code calls."""
    for framework in _frameworks.FRAMEWORKS:
        framework.look_for_gpus_again()
    if launch.gpus in ("none", "on demand"):
        return _None(may_pretend=launch.gpus == "on demand", is_watched=launch.strategy != "dp")
    return _Real(launch) if launch.gpus == "real" else _Pretend(launch)


class Gpus:
    device = _CPU  # as the code sees it
    real = _CPU

    def leave_the_choice(self) -> None:
        """Code that makes its own group starts on GPU 0, as under torchrun."""

    def finish(self) -> None:
        """The code has ended well."""

    def on_failure(self, error: BaseException) -> None:
        """Does not return if the trial is to start again."""

    def as_they_are(self) -> contextlib.AbstractContextManager[object]:
        """Inside, tensors say where they really are."""
        return contextlib.nullcontext()

    def leave(self) -> None:
        """The process is ending."""


class _None(Gpus):
    def __init__(self, *, may_pretend: bool, is_watched: bool) -> None:
        self._may_pretend, self._has_looked = may_pretend, False
        # Frameworks that choose for themselves must not take a GPU, nor conclude that they are alone.
        os.environ.update({_VISIBLE: "", "ACCELERATE_USE_CPU": "true"})
        if may_pretend:
            wrapping.wrap(torch_cuda.START, self._on_start)
        if is_watched:
            torch_cuda.hear_questions(self._on_question)

    def on_failure(self, error: BaseException) -> None:
        if self._may_pretend and demands.wants_gpus(_words(failures.describe(error))):
            _start_again()

    def _on_start(self, original: Callable[[], None]) -> None:
        """A library may only be probing. If it is not, its error will tell."""
        outside = (frame for frame in frames.callers() if not frame.f_globals.get("__name__", "").startswith("torch."))
        if outbox.is_open() and (caller := next(outside, None)) and frames.runs_users_code(caller):
            _start_again()
        original()

    def _on_question(self) -> None:
        if not self._has_looked and frames.runs_users_code(next(frames.callers())):
            self._has_looked = True
            outbox.send(LookedForGpus(frames.users()))


class _Some(Gpus):
    def __init__(self, launch: Launch) -> None:
        self._own = int(os.environ.get("LOCAL_RANK", 0))
        self._stands_by = launch.has_group  # the trial has chosen this rank's GPU, and the code has not
        self.device = torch.device("cuda", self._own)

    def _hear_choices(self) -> None:
        def choose(original: Callable[[Any], None], *args: Any, **kwargs: Any) -> None:
            self._stands_by = False
            original(*args, **kwargs)

        for seam in torch_cuda.CHOICES:
            seams.wrap(seam, choose)


class _Real(_Some):
    """CUDA is left to start when the code first uses it, so that the code may still choose which GPUs are visible."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.real, self._has_started = self.device, False
        self._hear_choices()
        wrapping.wrap(torch_cuda.START, self._on_start)

    def leave_the_choice(self) -> None:
        if self._stands_by and self._has_started:
            torch_cuda.make_current(0)
        self._stands_by = False

    def finish(self) -> None:
        """A kernel that failed, or a collective that no peer joins, shows only when the queue is waited for."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def _on_start(self, original: Callable[[], None]) -> None:
        original()
        is_first, self._has_started = not self._has_started, True
        if is_first and self._stands_by:
            torch_cuda.make_current(self._own % torch.cuda.device_count())


class _Pretend(_Some):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        if launch.gpus == "shared":
            self.real = torch.device("cuda", self._own % torch.cuda.device_count())
            torch.cuda.set_device(self.real)
        else:
            os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers would download CUDA kernels
        self._nccl = ranks.install(launch.nprocs, self.real, outbox.note)
        self._devices = self._nccl.mode.devices
        self._devices.stand_by(self._own * self._stands_by)
        self._hear_choices()

    def leave_the_choice(self) -> None:
        if self._stands_by:
            self._devices.stand_by(0)
        self._stands_by = False

    def finish(self) -> None:
        if self._devices.are_real:
            torch.cuda.synchronize()

    def on_failure(self, error: BaseException) -> None:
        failure = failures.describe(error)
        if not self._devices.are_real and demands.wants_real_gpus(error, f"{failure.type}: {failure.message}"):
            outbox.send(NeedsCuda())

    def as_they_are(self) -> contextlib.AbstractContextManager[object]:
        return torch_cuda.without_modes()

    def leave(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store is gone, and so are the peers
            self._nccl.leave()


def _words(failure: Failure) -> str:
    return f"{failure.type}: {failure.message}\n{failure.frames[-1].source if failure.frames else ''}"


def _start_again() -> NoReturn:
    outbox.send(WantsGpus())
    while True:
        time.sleep(60)
