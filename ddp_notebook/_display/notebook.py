"""What the display needs to know of IPython. None of it imports IPython where it is not running."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ddp_notebook._code import sources
from ddp_notebook._display import plain
from ddp_notebook._results.base import Result
from ddp_notebook._results.trial import Trial

_shown: list[weakref.ref[Any]] = []


def kernel() -> Any:
    """The running Jupyter kernel; None in a terminal or a script."""
    return getattr(sources.shell(), "kernel", None)


def first_showing(result: Result) -> bool:
    """Whether this cell has yet to draw `result`. From now on it counts as drawn."""
    shell = sources.shell()
    if shell is None:
        return True
    # A trial is copied when its origin is attached, and its ranks and findings are what the copies share.
    identity = next(iter((*result.ranks, *result.findings)), result) if isinstance(result, Trial) else result
    if any(shown() is identity for shown in _shown):
        return False
    if _forget not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _forget)
    _shown.append(weakref.ref(identity))
    return True


def _forget(*event: object) -> None:
    _shown.clear()


def put(text: str, html: Callable[[], str] | None = None) -> None:
    """Shows it in a notebook, and prints it elsewhere."""
    if kernel() is None:
        plain.write(text + "\n")
    else:
        publish_bundle({"text/plain": text} | ({"text/html": html()} if html else {}))


def publish(text: str, html: str) -> None:
    publish_bundle({"text/plain": text, "text/html": html})


def publish_bundle(bundle: Mapping[str, str]) -> None:
    from IPython.display import display

    display(dict(bundle), raw=True)
