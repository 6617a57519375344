"""What CPython does behind the scenes: on its way out, which ranks skip by `os._exit`, and with a frame's variables."""

import atexit
import ctypes
import functools
import gc
import inspect
import itertools
import multiprocessing
import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_LONGEST_FOLDER = 85  # bytes; past that, a socket's path in it is too long, and a worker's batches never arrive
_finalizing = threading.Lock()


def wind_down_pools() -> None:
    """Lets thread and process pools finish their queued work, and ends their idle workers."""
    for handler in reversed(getattr(threading, "_threading_atexits", [])):
        handler()


def run_exit_handlers() -> None:
    """Errors in handlers go to `sys.unraisablehook`."""
    atexit._run_exitfuncs()


def disown_finalizers() -> None:
    """Keeps existing finalizers from running at exit. torch's take 0.1 s, in every process forked from here."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def keep_multiprocessing_files_in(folder: str) -> None:
    """A killed DataLoader worker would otherwise leave its `pymp-*` folder behind."""
    if len(os.fsencode(folder)) <= _LONGEST_FOLDER:
        multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]


def skip_finalizer(obj: object) -> None:
    """CPython finalizes an object once at most (PEP 442), so that one time is used up here, on nothing."""
    kind = type(obj)
    with _finalizing:
        own = vars(kind).get("__del__")
        type.__setattr__(kind, "__del__", lambda _: None)
        try:
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(obj))
        finally:
            if own is None:
                type.__delattr__(kind, "__del__")
            else:
                type.__setattr__(kind, "__del__", own)


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of `f_locals`. Before Python 3.13, reading it leaves a snapshot that defeats a later `del`."""
    snapshot, code = frame.f_locals, frame.f_code
    found = dict(snapshot)
    # Three references are the frame's, ours and the call's. A fourth is the user's `locals()`, or a debugger's.
    if type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(snapshot) == 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def instances(kind: type[T]) -> list[T]:
    """All that the collector knows of.

    It is one call into C. Between two, another thread could find our list holding a tuple that it is still building.
    """
    objects: list[Any] = []
    fill, empty = map(objects.extend, map(gc.get_objects, [None])), map(list.clear, [objects])
    pick = itertools.compress(objects, map(functools.partial(type.__subclasscheck__, kind), map(type, objects)))
    return list(itertools.chain(filter(None, fill), pick, filter(None, empty)))
