"""Finds what stops an object from being sent, by running each transport on it in a forked child.

transports/ runs the real thing and fills a `Survey`. blame/ gives each object its path and turns faults into things to
change, advice/ words them, and `tree` keeps the picture. On request, mending/ works out a cell that mends them.
"""

from collections.abc import Callable, Mapping, Sequence

from ddp_notebook._check import mending, reporting
from ddp_notebook._check.transports import TRANSPORTS, cloud
from ddp_notebook._results.report import Mending, Report

__all__ = ["TRANSPORTS", "check", "check_shipment", "mend"]


def check(
    obj: object, *, name: str, transports: Sequence[str], timeout: float, progress: Callable[[str], None] | None = None
) -> Report:
    """The transports share `timeout`. `name` is the expression that every path starts from."""
    kinds = [TRANSPORTS[transport] for transport in transports]
    return reporting.report(obj, name, kinds, timeout, progress or (lambda text: None))


def check_shipment(obj: object, *, name: str, timeout: float) -> Report:
    """Under cloudpickle as a trial extends it."""
    return reporting.report(obj, name, [cloud.ForTrial], timeout, lambda text: None)


def mend(
    obj: object,
    name: str,
    transports: Sequence[str],
    timeout: float,
    progress: Callable[[str], None],
    holds_secret: Callable[[Mapping[str, object], str], bool],
) -> Mending:
    """`holds_secret` judges source, given the notebook's variables. The cell writes none that holds one to a file."""
    return mending.mend(obj, name, [TRANSPORTS[transport] for transport in transports], timeout, progress, holds_secret)
