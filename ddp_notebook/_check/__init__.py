"""Finds what stops an object from being sent, by running each transport on it in a forked child.

transports/ runs the real thing and fills a `Survey`. `graph` gives each object its path, `blame`
and `grouping` turn faults into things to change, advice/ words them, and `tree` keeps the picture.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ddp_notebook._results.report import Report

TRANSPORTS = ("spawn", "pickle", "cloudpickle", "deepcopy", "yaml", "checkpoint", "fork")


def check(
    obj: object, *, name: str, transports: Sequence[str], timeout: float, progress: Callable[[str], None] | None = None
) -> "Report":
    """The transports share `timeout`. `name` is the expression that every path starts from."""
    from ddp_notebook._check import reporting

    return reporting.report(obj, name, transports, timeout, progress or (lambda text: None), for_trial=False)


def check_shipment(obj: object, *, name: str, timeout: float) -> "Report":
    """Under cloudpickle as a trial extends it."""
    from ddp_notebook._check import reporting

    return reporting.report(obj, name, ["cloudpickle"], timeout, lambda text: None, for_trial=True)
