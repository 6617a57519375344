"""Which pretend GPUs a rank sees, and which of them each thread has chosen."""

import os
import threading
from typing import Any

import torch

from ddp_notebook._pretend_gpus.operations import Place

CPU = torch.device("cpu")
INVALID_DEVICE = 101  # cudaErrorInvalidDevice, which torch gives as the error_code of its AcceleratorError
_VISIBLE = "CUDA_VISIBLE_DEVICES"


class Devices:
    def __init__(self, count: int, real: torch.device) -> None:
        self.real, self.are_real = real, real.type == "cuda"
        self.is_started = self._is_bad_fork = False
        self._all, self._first_visible = [str(index) for index in range(count)], os.environ.get(_VISIBLE)
        self._names = self._all
        self._thread, self._mains = threading.local(), 0
        os.register_at_fork(after_in_child=self._after_fork)

    def names(self) -> list[str]:
        """As in CUDA, code may choose among the GPUs until it first uses one."""
        visible = os.environ.get(_VISIBLE)
        if not self.is_started:
            is_chosen = visible is not None and visible != self._first_visible
            listed = [name.strip() for name in (visible or "").split(",")]
            self._names = [name for name in listed if name and not name.startswith("-")] if is_chosen else self._all
        return self._names

    def count(self) -> int:
        return len(self.names())

    def start(self) -> None:
        if self.is_started:
            return
        if self._is_bad_fork:
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the "
                "'spawn' start method"
            )
        if not self.names():
            raise RuntimeError("No CUDA GPUs are available")
        self.is_started = True

    def stand_by(self, index: int) -> None:
        """Chooses a GPU on the code's behalf, and leaves it free to choose which are visible."""
        self._mains = index

    def begin_thread(self) -> None:
        self._thread.index = 0

    @property
    def current(self) -> int:
        """Autograd's threads, which Python did not start, work for the main one."""
        index: int = getattr(self._thread, "index", self._mains)
        return index if index < len(self._names) else 0

    def choose(self, index: int) -> int:
        """Returns the earlier choice. A negative index changes nothing."""
        if index < 0:
            return -1
        self.require(index)
        before = self.current
        if hasattr(self._thread, "index"):
            self._thread.index = index
        else:
            self._mains = index
        return before

    def require(self, index: int) -> int:
        self.start()
        if index >= len(self._names):
            error = RuntimeError(
                f"CUDA error: invalid device ordinal\nThere is no cuda:{index}: a trial pretends one GPU for each rank "
                "of a machine."
            )
            vars(error).update(error_code=INVALID_DEVICE, gpu=index)
            raise error
        return index

    def place_of(self, device: Any) -> Place:
        """For a `torch.device` of the CPU or CUDA."""
        if device.type != "cuda":
            return None
        self.start()
        return self.current if device.index is None else self.require(device.index)

    def index_of(self, device: Any = None) -> int:
        """For the argument of a function of `torch.cuda`."""
        if isinstance(device, torch.cuda.device):
            device = device.idx
        if isinstance(device, int):
            return device
        named = torch.device("cuda" if device is None else device)
        if named.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {named}")
        return self.current if named.index is None else named.index

    def _after_fork(self) -> None:
        self._is_bad_fork, self.is_started = self._is_bad_fork or self.is_started, False


def named(device: Any) -> Any:
    """torch reads a bare number as an index of the accelerator that it was built for."""
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
