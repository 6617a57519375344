"""Streams and events. A pretend GPU does its work at once, so there is never anything to wait for."""

import itertools
import threading
import time
from typing import Any

import torch

from ddp_notebook._internals import patching
from ddp_notebook._pretend_gpus import answers
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.stand_ins import nothing

_numbers = itertools.count(1)
_chosen = threading.local()
_defaults: dict[int, "PretendStream"] = {}


class PretendEvent:
    def __init__(self, *args: object, **kwargs: object) -> None:
        self._time: float | None = None
        self.device: torch.device | None = None

    def record(self, stream: object = None) -> None:
        self._time, self.device = time.perf_counter(), torch.device("cuda", _index(None))

    def elapsed_time(self, end_event: "PretendEvent") -> float:
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class PretendStream:
    device_type = 1  # CUDA

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: object) -> None:
        self.device_index = _index(device)
        self.device, self.priority = torch.device("cuda", self.device_index), priority
        self.stream_id = self.cuda_stream = self.native_handle = next(_numbers)
        self._before: list[PretendStream] = []

    def __enter__(self) -> "PretendStream":
        self._before.append(current_stream(self.device))
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(self._before.pop())

    def record_event(self, event: PretendEvent | None = None) -> PretendEvent:
        event = event or PretendEvent()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: PretendEvent) -> None:
        pass

    def wait_stream(self, stream: "PretendStream") -> None:
        pass

    def synchronize(self) -> None:
        pass


def _index(device: Any) -> int:
    return torch.cuda.current_device() if device is None or str(device) == "cpu" else torch.cuda.device(device).idx


def default_stream(device: Any = None) -> PretendStream:
    index = _index(device)
    return _defaults.get(index) or _defaults.setdefault(index, PretendStream(index))


def current_stream(device: Any = None) -> PretendStream:
    return vars(_chosen).get(str(_index(device))) or default_stream(device)


def set_stream(stream: PretendStream | None) -> None:
    if stream is not None:
        setattr(_chosen, str(stream.device_index), stream)


def install(mode: Pretence) -> None:
    patching.replace_in((torch, *answers.modules()), Stream=PretendStream, Event=PretendEvent)
    patching.replace_in(
        answers.modules(), current_stream=current_stream, default_stream=default_stream, set_stream=set_stream
    )
    patching.replace((torch.Tensor, "record_stream"), nothing)
