"""`load`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddp_notebook import _display
from ddp_notebook._errors import WrongCall, suggestion
from ddp_notebook._findings import a
from ddp_notebook._results import saved


def load(path: str | os.PathLike[str]) -> Any:
    """Say why a job died or hung, from what it left behind, or open what a result's `save` wrote. It never runs code.

    `path` is a job's log, a folder of logs or of Flight Recorder dumps, a recording's folder, or a saved result.
    A job gives a `Trial`.

    Raises ValueError for a file that is missing, truncated, foreign, too large, or from a newer release.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise WrongCall(f"load takes the path of a log, a folder or a saved result, not {a(type(path).__name__)}.")
    source = Path(os.path.expanduser(path))
    try:
        with _display.progress_bar(f"Reading {source.name}") as on_progress:
            return _read(source, on_progress)
    except OSError as error:
        near = suggestion(source.name, (file.name for file in source.parent.glob("*") if file != source))
        hint = near or " Name a log, a folder of logs or dumps, or a saved result."
        raise WrongCall(f"Cannot read {error.filename or source}: {error.strerror}.{hint}") from error


def _read(source: Path, on_progress: Callable[[float], None]) -> Any:
    from ddp_notebook._post_mortem import files
    from ddp_notebook._recording import reader

    if not source.is_dir():
        return files.explain_file(source, on_progress) or saved.read(source)
    if any(not files.is_dump(header) for header in reader.headers_in(source)[:1]):
        return reader.read(source)
    if trial := files.explain_folder(source, on_progress):
        return trial
    raise WrongCall(
        f"{source} holds no recording, no Flight Recorder dump, and no log with a name such as *.log, *.out or *.err. "
        "Name a log itself, or record a job with: torchrun ... -m ddp_notebook train.py"
    )
