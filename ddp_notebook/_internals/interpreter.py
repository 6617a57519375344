"""What CPython does on its way out, for ranks, which leave by `os._exit`."""

import atexit
import multiprocessing
import os
import threading
import weakref

_LONGEST_FOLDER = 85  # bytes; past that, a socket's path in it is too long, and a worker's batches never arrive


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
