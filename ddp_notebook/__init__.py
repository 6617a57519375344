"""A debugger for distributed PyTorch. In a notebook, start with `%load_ext ddp_notebook`."""

import importlib as _importlib
import typing as _typing

from ddp_notebook._results import base as _base

if _typing.TYPE_CHECKING:
    from ddp_notebook._api.attach import attach
    from ddp_notebook._api.check import check
    from ddp_notebook._api.compare import compare
    from ddp_notebook._api.environment import environment
    from ddp_notebook._api.estimate import estimate
    from ddp_notebook._api.load import load
    from ddp_notebook._api.reproduce import reproduce
    from ddp_notebook._api.start import start
    from ddp_notebook._api.trial import trial
    from ddp_notebook._findings import Finding, Location
    from ddp_notebook._results.comparison import Comparison
    from ddp_notebook._results.environment import Environment
    from ddp_notebook._results.estimate import Estimate
    from ddp_notebook._results.report import Report
    from ddp_notebook._results.trial import Trial

__all__ = [
    "Comparison",
    "Environment",
    "Estimate",
    "Finding",
    "Location",
    "Report",
    "Trial",
    "attach",
    "check",
    "compare",
    "environment",
    "estimate",
    "load",
    "reproduce",
    "start",
    "trial",
]


def _load_renderer() -> _base.Renderer:
    from ddp_notebook import _display

    return _display


_base.Result._renderer = _load_renderer


def __getattr__(name: str) -> object:
    # Names load on first use, so that importing the package imports neither torch nor IPython.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("Finding", "Location"):
        module = "_findings"
    else:
        module = f"_api.{name}" if name.islower() else f"_results.{name.lower()}"
    return getattr(_importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "load_ipython_extension"]


def load_ipython_extension(shell: object) -> None:
    """Called by `%load_ext ddp_notebook`."""
    from ddp_notebook import _magics

    _magics.register(shell)
