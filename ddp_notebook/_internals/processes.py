"""The private parts of multiprocessing with which a trial's ranks stand in for the processes of a script."""

import contextlib
import multiprocessing
import multiprocessing.context
import multiprocessing.resource_sharer
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any


def work_of(process: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return process._target, process._args, process._kwargs


def start_method(process: Any) -> str:
    return str(process._start_method or multiprocessing.get_start_method())


def pretend_started(process: Any, on_join: Callable[[], None]) -> None:
    """From now on it looks like a process that has ended well."""

    def wait(timeout: float | None = None) -> int:
        on_join()
        return 0

    nothing = dict.fromkeys(("close", "terminate", "kill"), lambda: None)
    process._popen = SimpleNamespace(pid=0, poll=lambda: 0, wait=wait, **nothing)


@contextlib.contextmanager
def as_if_spawning() -> Iterator[None]:
    """Queues and locks let themselves be pickled only then."""
    popen: Any = SimpleNamespace(duplicate_for_child=int, DupFd=multiprocessing.resource_sharer.DupFd)
    multiprocessing.context.set_spawning_popen(popen)
    try:
        yield
    finally:
        multiprocessing.context.set_spawning_popen(None)


def reducers() -> dict[type, Any]:
    """Those with which tensors and connections cross to another process."""
    return ForkingPickler._extra_reducers  # type: ignore[attr-defined,no-any-return]
