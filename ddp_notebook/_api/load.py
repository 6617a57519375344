"""`load`."""

import os
from pathlib import Path
from typing import Any

from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import a
from ddp_notebook._results import saved


def load(path: str | os.PathLike[str]) -> Any:
    """Open what a result's `save` wrote, or diagnose the folder of a recorded job. It never runs code.

    Raises ValueError for a file that is missing, truncated, foreign, or from a newer release.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise WrongCall(f"load takes the path of a saved result or a recording, not {a(type(path).__name__)}.")
    source = Path(path).expanduser()
    if not source.is_dir():
        return saved.read(source)
    from ddp_notebook._recording import reader

    return reader.read(source)
