"""`reproduce`."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeGuard

from ddp_notebook import _display
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import a
from ddp_notebook._reproduce.history import note_failures
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial

__all__ = ["note_failures", "reproduce"]


def reproduce(
    result: Report | Trial | Comparison,
    folder: str | os.PathLike[str],
    *,
    repo: str | None = None,
    verify: bool = False,
    minimise: bool = False,
    budget: float = 300,
    overwrite: bool = False,
    include: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
) -> Path:
    """Write a folder that causes the failure in `result` with plain torch, and return its notebook's path.

    The notebook holds only the statements of this kernel's history that the failure depends on. Secrets
    and home folders are replaced by placeholders, and nothing is uploaded.

    Args:
        result: What `check`, `trial` or `compare` returned in this kernel.
        folder: Where to write. It must be new or empty, unless `overwrite` is set.
        repo: The `owner/name` or gist that you will publish it in, for Colab and Binder badges.
        verify: Run the notebook in a new kernel, and say whether the same failure appeared.
        minimise: Verify, then drop statements for as long as it still appears.
        budget: The seconds that minimising may take.
        overwrite: Replace the files of an earlier reproduction in `folder`. No other file is ever replaced.
        include: Text files or folders below the working directory to add, such as a configuration.
    """
    if not isinstance(result, (Report, Trial, Comparison)):
        raise WrongCall(f"Cannot reproduce {a(type(result).__name__)}. Give the result of check, trial or compare.")
    if result._origin is None or not result._origin.is_from_here:
        raise WrongCall(
            "Cannot reproduce a result that was loaded from a file: it does not hold the code that made it. "
            "Run the check or trial again in this kernel."
        )
    if isinstance(budget, bool) or not isinstance(budget, (int, float)) or not 0 < budget < math.inf:
        raise WrongCall(f"budget is {budget!r}. Give a number of seconds above zero, such as budget=300.")
    from ddp_notebook._reproduce.folder import Export, write

    request = Export(_destination(folder, overwrite), repo, verify, minimise, budget, _paths(include))
    with _display.progress("Reproducing") as say:
        notebook, summary = write(result, request, say)
    print(summary)
    return notebook


def _destination(folder: object, overwrite: bool) -> Path:
    if not _is_path(folder):
        raise WrongCall(f"folder is {folder!r}. Give the path of a new folder, such as 'reproduction'.")
    path = Path(folder).expanduser()
    if path.exists() and not path.is_dir():
        raise WrongCall(f"{path} is a file. Give the path of a new folder.")
    if path.is_dir() and any(path.iterdir()) and not overwrite:
        raise WrongCall(f"{path} exists and is not empty. Name another folder, or pass overwrite=True (--overwrite).")
    return path


def _paths(include: object) -> tuple[Path, ...]:
    given: Sequence[Any] = include if isinstance(include, (list, tuple)) else [include]
    if not all(map(_is_path, given)):
        raise WrongCall(f"include is {include!r}. Give a path or a list of paths, such as include=['configs'].")
    return tuple(Path(path).expanduser() for path in given)


def _is_path(value: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, (str, os.PathLike)) and bool(os.fspath(value))
