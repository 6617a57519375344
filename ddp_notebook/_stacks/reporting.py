"""Tells the kernel of exceptions, wherever in the rank they end up."""

import bdb
import sys
import threading
import traceback
from typing import Any

from ddp_notebook._code import frames, syntax
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Idle, Phase, Raised
from ddp_notebook._stacks import failures


def report(error: BaseException, phase: Phase) -> None:
    outbox.send(Raised(failures.describe(error), phase))


def report_cleanup(errors: list[BaseException]) -> None:
    for error in errors:
        if not failures.is_disconnection(error) and not isinstance(error, (SystemExit, KeyboardInterrupt, bdb.BdbQuit)):
            report(error, "cleanup")


def report_early_exit(leaving: SystemExit) -> None:
    """`sys.exit(main())` on a script's last line is its end, and no early exit."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(leaving.__traceback__)]
    lines = [(file, line) for file, line in places if frames.is_users(file)]
    if not exit_code(leaving) and not all(syntax.is_last(*line) for line in lines):
        fix = "See why it left: for a missing file or flag, or since its work looked done."
        outbox.send(Idle("exit", "The script exited before its end.", fix, failures.describe(leaving).frames))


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
