"""`ddp_notebook.check`."""

import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ddp_notebook._findings import a
from ddp_notebook._internals import interrupts

with interrupts.held_back():
    from ddp_notebook import _check, _display
    from ddp_notebook._check import changes
    from ddp_notebook._code import sources
    from ddp_notebook._errors import WrongCall, require_choice
    from ddp_notebook._results import saved
    from ddp_notebook._results.origin import Mention, Origin
    from ddp_notebook._results.report import Mender, Mending, Report


def check(
    obj: object,
    *,
    name: str = "obj",
    transport: str | Sequence[str] = "spawn",
    timeout: float = 60,
    against: str | os.PathLike[str] | Report | None = None,
) -> Report:
    """Find everything that stops `obj` from being sent, each with its path and a fix.

    `name` is the expression that paths start from. `transport` is "spawn", "pickle", "cloudpickle",
    "deepcopy", "yaml", "checkpoint" or "fork", several of those, or "all". What is not decided in
    `timeout` seconds is reported as undecided. `against` is an earlier report, or the file that it
    was saved to; `Report.changes` then says what broke and what was mended since.
    """
    if not isinstance(name, str) or not name.strip():
        raise WrongCall(f"name is {name!r}. Give the expression that paths should start from, such as name='trainer'.")
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not 0 < timeout < math.inf:
        raise WrongCall(f"timeout is {timeout!r}. Give a number of seconds above zero, such as timeout=60.")
    transports = _transports(transport)
    before = None if against is None else _earlier(against, transports)
    with _display.progress(f"Checking {name}") as say:
        report = _check.check(obj, name=name, transports=transports, timeout=float(timeout), progress=say)
    if before is not None:
        since = "the earlier report" if isinstance(against, Report) else str(against)
        report = dataclasses.replace(report, changes=changes.between(before, report, since))
    has_errors = any(finding.severity == "error" for finding in report.findings)
    mender = Mender(functools.partial(_mend, obj, name, transports, float(timeout))) if has_errors else None
    return dataclasses.replace(report, _origin=Origin(Mention.of(obj), cell=sources.cell_number()), _mender=mender)


def _mend(obj: object, name: str, transports: list[str], timeout: float) -> Mending:
    with interrupts.held_back():
        from ddp_notebook._reproduce import scrubbing

        scrubbing.Scrubber()  # its detectors are imported here once, and not in each child

    def holds_secret(variables: Mapping[str, object], source: str) -> bool:
        scrubber = scrubbing.Scrubber()
        scrubber.learn_named([*os.environ.items(), *variables.items()])
        scrubber.learn([source])
        scrubber.scrub(source)
        return any(placeholder != scrubbing.HOME for placeholder, _ in scrubber.replaced())

    with _display.progress(f"Proving a fix for {name}") as say:
        return _check.mend(obj, name, transports, timeout, say, holds_secret)


def _transports(transport: object) -> list[str]:
    names = list(transport) if isinstance(transport, Iterable) and not isinstance(transport, str) else [transport]
    if not names:
        raise WrongCall(f"transport names nothing. Choose from: {', '.join(_check.TRANSPORTS)}, all.")
    for name in names:
        require_choice("transport", name, (*_check.TRANSPORTS, "all"))
    return list(_check.TRANSPORTS if "all" in names else dict.fromkeys(map(str, names)))


def _earlier(against: object, transports: list[str]) -> Report:
    before = saved.read(Path(against).expanduser()) if isinstance(against, (str, os.PathLike)) else against
    if not isinstance(before, Report):
        raise WrongCall(
            f"against holds {a(type(before).__name__)}. Give a check's report, or the file it was saved to."
        )
    checked = [tree.transport for tree in before.trees if tree.nodes]
    if not set(checked) & set(transports):
        raise WrongCall(
            f"The earlier report checked {', '.join(checked) or 'nothing'}, and this check is for "
            f"{', '.join(transports)}. Give the same transport to compare them."
        )
    return before
