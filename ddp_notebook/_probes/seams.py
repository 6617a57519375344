"""Wraps a function of torch's inside a rank, and keeps a probe's own failure away from the user's training."""

import contextlib
import functools
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from ddp_notebook._internals import torch_cuda, torch_distributed, wrapping
from ddp_notebook._protocol import outbox

P = ParamSpec("P")
R = TypeVar("R")
_stood_down: set[str] = set()
_unrecorded_threads: set[int] = set()
_AS_IT_IS = contextlib.nullcontext()


def wrap(seam: wrapping.Seam, around: Callable[..., Any]) -> None:
    """Calls to the attribute become `around(original, *args, **kwargs)`, which torch.compile leaves alone."""
    wrapping.wrap(seam, around, torch_distributed.untraced)


def step_hook(probe: str, function: Callable[..., None]) -> Callable[..., None]:
    """Makes `function` fit to be a hook of every optimizer."""
    note = f"The {probe} probe stood down for an optimizer step that is compiled with fullgraph=True."
    return torch_distributed.untraced_hook(function, lambda: outbox.unwatched(note))


def stand_down(probe: str, reason: str) -> None:
    if probe not in _stood_down:
        _stood_down.add(probe)
        outbox.unwatched(f"The {probe} probe stood down: {reason}.")


def is_up(probe: str) -> bool:
    return probe not in _stood_down and outbox.is_open()


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    """The probes' own tensor operations are no part of the user's profile."""
    thread = threading.get_ident()
    if thread in _unrecorded_threads:  # one probe has called another
        yield
        return
    _unrecorded_threads.add(thread)
    torch_distributed.record_operators(False)
    try:
        yield
    finally:
        torch_distributed.record_operators(True)
        _unrecorded_threads.discard(thread)


def _is_from_a_signal_handler(error: Exception) -> bool:
    """Such an error only happened to strike during a probe, and is meant for the user's code."""
    handlers = {id(getattr(signal.getsignal(number), "__code__", None)) for number in signal.valid_signals()}
    return any(id(frame.f_code) in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_from_an_earlier_kernel(error: Exception) -> bool:
    """A GPU reports a failed kernel to whoever next talks to it."""
    return isinstance(error, RuntimeError) and str(error).startswith("CUDA error") and "out of memory" not in str(error)


def guarded(probe: str) -> Callable[[Callable[P, R]], Callable[P, R | None]]:
    """Probes read the user's objects, which can do anything. An error turns the probe off, and is reported."""

    def decorate(function: Callable[P, R]) -> Callable[P, R | None]:
        @functools.wraps(function)
        def guard(*args: P.args, **kwargs: P.kwargs) -> R | None:
            if not is_up(probe):
                return None
            try:
                if not (torch_distributed.is_profiling() or torch_cuda.has_modes()):
                    return function(*args, **kwargs)
                # Past every function mode, a probe sees where tensors really are.
                with torch_cuda.without_modes(), _unrecorded() if torch_distributed.is_profiling() else _AS_IT_IS:
                    return function(*args, **kwargs)
            except Exception as error:
                if _is_from_a_signal_handler(error) or _is_from_an_earlier_kernel(error):
                    raise
                stand_down(probe, f"{type(error).__name__}: {str(error)[:200]}")
                return None

        return guard

    return decorate
