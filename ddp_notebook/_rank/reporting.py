"""Tells the kernel of exceptions, wherever in the rank they end up."""

import sys
import threading
from typing import Any

from ddp_notebook._events import Phase, Raised
from ddp_notebook._rank import failures, outbox


def report(error: BaseException, phase: Phase) -> None:
    outbox.send(Raised(failures.describe(error), phase))


def report_cleanup(errors: list[BaseException]) -> None:
    for error in errors:
        if not failures.is_disconnection(error) and not isinstance(error, (SystemExit, KeyboardInterrupt)):
            report(error, "cleanup")


def watch_threads() -> None:
    previous = threading.excepthook

    def on_exception(details: threading.ExceptHookArgs) -> None:
        if details.exc_value is not None and not isinstance(details.exc_value, SystemExit):
            report(details.exc_value, "thread")
        previous(details)

    threading.excepthook = on_exception


def watch_exit_handlers() -> None:
    previous = sys.unraisablehook

    def on_exception(details: Any) -> None:
        if details.exc_value is not None and "atexit" in (details.err_msg or ""):
            report_cleanup([details.exc_value])
        previous(details)

    sys.unraisablehook = on_exception


def exit_code(error: SystemExit) -> int:
    return error.code if isinstance(error.code, int) else int(error.code is not None)
