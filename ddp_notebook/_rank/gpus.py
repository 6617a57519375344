"""Gives a rank its GPUs: none, pretend ones, or real ones."""

import contextlib
import os
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import torch

from ddp_notebook import _frameworks, _pretend_gpus
from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.needs_cuda import NeedsCuda
from ddp_notebook._diagnose.faults.wrong_device import GlobalRankAsGpu
from ddp_notebook._internals import lookup, names, patching, torch_cuda
from ddp_notebook._pretend_gpus import demands, fused, gaps
from ddp_notebook._pretend_gpus.devices import INVALID_DEVICE
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.nccl import Nccl
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import LookedForGpus, WantsGpus
from ddp_notebook._protocol.wire import Launch
from ddp_notebook._taps.steps import steps

_CPU = torch.device("cpu")
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_MOST_GPUS = 16


def provide(launch: Launch) -> "Gpus":
    """Call it before the probes are installed, which must see what the code calls."""
    for framework in _frameworks.FRAMEWORKS:
        framework.look_for_gpus_again()
    if launch.gpus == "real":
        return _Real(launch)
    if launch.gpus in ("none", "on demand"):
        # Frameworks that choose for themselves must not take a GPU, nor conclude that they are alone.
        os.environ.update({_VISIBLE: "", "ACCELERATE_USE_CPU": "true"})
        return _Rehearsed(launch) if launch.strategy == "dp" else _None(launch)
    return _Pretend(launch)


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
    def __init__(self, launch: Launch) -> None:
        self._may_pretend = launch.gpus == "on demand" and not launch.is_live  # live ranks hold the user's variables
        self._is_script = launch.settings is None
        self._questions, self._has_looked = demands.Questions(), False
        torch_cuda.hear_questions(self._on_question)
        for framework in _frameworks.FRAMEWORKS:
            framework.hear_of_gpu_features(self._on_feature)
        if self._may_pretend:
            patching.wrap(names.CUDA_START, self._on_start)
            fused.hear_of_uses(_start_again)
            for framework in _frameworks.FRAMEWORKS:
                framework.hear_of_device_choices(self._leave_the_cpu)

    def on_failure(self, error: BaseException) -> None:
        if demands.is_for_gpus(error, self._questions):
            outbox.send(LookedForGpus((), is_demand=True))
            if self._may_pretend:
                _start_again()

    def _on_feature(self, name: str) -> None:
        if self._may_pretend:
            _start_again()
        outbox.unwatched(f'{name} is dropped on the CPU, so it was not tried. Use device="pretend" to try it.')

    def _on_start(self, original: Callable[[], None]) -> None:
        """A library may only be probing. If it is not, its error will tell."""
        outside = (frame for frame in frames.callers() if not frame.f_globals.get("__name__", "").startswith("torch."))
        if outbox.is_open() and (caller := next(outside, None)) and frames.runs_users_code(caller):
            _start_again()
        original()

    def _on_question(self) -> None:
        self._questions.hear()
        if not self._has_looked and frames.runs_users_code(next(frames.callers())):
            self._has_looked = True
            outbox.send(LookedForGpus(frames.users()))
            if self._may_pretend:
                self._leave_the_cpu("The code")

    def _leave_the_cpu(self, asker: str) -> None:
        if not outbox.is_open():
            return
        if self._is_script and not steps.total:  # a function's objects are on the CPU, where the notebook made them
            _start_again()
        outbox.note(f'{asker} asked for a GPU and got none, so its GPU branch was not tried. Use device="pretend".')


class _Some(Gpus):
    def __init__(self, launch: Launch) -> None:
        self._rank, self._own = int(os.environ.get("RANK", 0)), int(os.environ.get("LOCAL_RANK", 0))
        self._stands_by = launch.has_group  # the trial has chosen this rank's GPU, and the code has not
        self.device = torch.device("cuda", self._own)

    def on_failure(self, error: BaseException) -> None:
        rank = self._rank
        if rank != self._own and rank >= torch.cuda.device_count() and _is_about_gpu(error, rank):
            outbox.send(GlobalRankAsGpu(torch.cuda.device_count()))

    def _on_choice(self) -> None:
        self._stands_by = False


class _Real(_Some):
    """CUDA is left to start when the code first uses it, so that the code may still choose which GPUs are visible."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.real, self._has_started = self.device, False
        torch_cuda.hear_choices(self._on_choice)
        patching.wrap(names.CUDA_START, self._on_start)

    def leave_the_choice(self) -> None:
        if self._stands_by and self._has_started:
            torch_cuda.make_current(0)
        self._stands_by = False

    def finish(self) -> None:
        """A kernel that failed, or a collective that no peer joins, shows only when the queue is waited for."""
        if torch.cuda.is_initialized():
            used = [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(gpu)]
            for gpu in used or [torch.cuda.current_device()]:
                torch.cuda.synchronize(gpu)

    def _on_start(self, original: Callable[[], None]) -> None:
        original()
        is_first, self._has_started = not self._has_started, True
        if is_first and self._stands_by:
            torch_cuda.make_current(self._own % torch.cuda.device_count())


class _Pretend(_Some):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        if launch.gpus == "shared":
            place = self._rank if launch.played_nodes > 1 else self._own
            self.real = torch.device("cuda", place % torch.cuda.device_count())
            torch.cuda.set_device(self.real)
        else:
            os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers would download CUDA kernels
        mode = self._pretend(launch.nprocs)
        self._nccl, self._devices = Nccl(mode), mode.devices
        self._devices.stand_by(self._own * self._stands_by)
        torch_cuda.hear_choices(self._on_choice)

    def leave_the_choice(self) -> None:
        if self._stands_by:
            self._devices.stand_by(0)
        self._stands_by = False

    def finish(self) -> None:
        if self._devices.are_real:
            torch.cuda.synchronize()

    def on_failure(self, error: BaseException) -> None:
        if isinstance(error, lookup.MissingName) or (not self._devices.are_real and gaps.is_a_gap(error)):
            outbox.send(NeedsCuda())
        else:
            super().on_failure(error)

    def as_they_are(self) -> contextlib.AbstractContextManager[object]:
        return torch_cuda.without_modes()

    def leave(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store is gone, and so are the peers
            self._nccl.leave()

    def _pretend(self, count: int) -> Pretence:
        return _pretend_gpus.install(count, self.real, outbox.note)


class _Rehearsed(_Pretend):
    """For DataParallel, under code that runs on the CPU. It may name any GPUs as its `device_ids`."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.device = _CPU
        if launch.gpus == "on demand" and launch.settings is None:  # a script takes its GPU branch, as in other trials
            for name in ("is_available", "device_count"):
                patching.wrap((torch.cuda, name), self._on_question)

    def _on_question(self, original: Callable[[], object]) -> object:
        if outbox.is_open() and not steps.total and frames.runs_users_code(next(frames.callers())):
            _start_again()
        return original()

    def _pretend(self, count: int) -> Pretence:
        return _pretend_gpus.install(max(count, _MOST_GPUS), self.real, outbox.note, is_strict=False)


def _is_about_gpu(error: BaseException, index: int) -> bool:
    """CUDA refused it, or torch failed with it in hand before CUDA was asked, as with DDP's `device_ids`."""
    if getattr(error, "error_code", None) == INVALID_DEVICE:
        return getattr(error, "gpu", index) == index
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    held = frame.f_locals.values() if gaps.is_in(gaps.module_of(frame), ("torch",)) else ()
    return any(type(value) is torch.device and value == torch.device("cuda", index) for value in held)


def _start_again() -> NoReturn:
    outbox.send(WantsGpus())
    while True:
        time.sleep(60)
