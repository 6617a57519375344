"""`environment`."""

from ddp_notebook import _environment
from ddp_notebook._results.environment import Environment


def environment() -> Environment:
    """Versions, devices, limits and distributed settings, with warnings about those known to break.

    It does not initialise CUDA. The result's `markdown()` is a table to paste into a bug report.
    """
    return _environment.environment()
