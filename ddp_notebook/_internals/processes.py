"""The private parts of multiprocessing with which ranks stand in for a script's processes, or reach their own."""

import contextlib
import multiprocessing
import multiprocessing.context
import multiprocessing.resource_sharer
import multiprocessing.spawn
import sys
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any, NamedTuple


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


def run_in_spawned(module: str, call: Callable[[], str]) -> None:
    """Each process that is spawned from now on first evaluates what `call` gives, among the module's names."""
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {module: _CallOnLoading(module, call())}


class _CallOnLoading(NamedTuple):
    module: str
    call: str

    def __reduce__(self) -> tuple[Any, ...]:
        """It is loaded before the new process has its `sys.path`."""
        path = [entry for entry in sys.path if isinstance(entry, str)]
        names = f"vars(importlib.import_module({self.module!r}))"
        return exec, (f"import importlib, sys; sys.path[:] = {path!r}; eval({self.call!r}, {names})",)
