"""Runs one target on a single device, under DP and under DDP, and sets the outcomes side by side."""

import contextlib
import dataclasses
import functools
import tempfile
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from ddp_notebook import _check
from ddp_notebook._compare import resuming, verdicts
from ddp_notebook._compare.loops import MeasuredLoop
from ddp_notebook._compare.modules import MeasuredModule
from ddp_notebook._compare.runs import Runs
from ddp_notebook._compare.verdicts import Parity
from ddp_notebook._files import stores
from ddp_notebook._payload.targets import Call, Cell, Script
from ddp_notebook._protocol.measures import Measure
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial

_SECONDS_FOR_CHECK = 60
_NOT_MEASURED = "The numbers were not compared, since the run that measured them failed."


def compare(call: Call, runs: Runs, say: Callable[[str], None], ignore: Collection[str]) -> Comparison:
    is_module = isinstance(call.target, torch.nn.Module)
    with _folders() as new_folder:
        trials, parities = (_of_a_module if is_module else _of_a_loop)(call, runs, new_folder)
    outcomes = {strategy: verdicts.of_trial(strategy, trials, is_module) for strategy in verdicts.WHERE}
    spawn, parity = None, parities.get("ddp", Parity())
    if all(trial.outcome != "stopped" for trial in trials.values()):
        outcomes = {name: parities.get(name, Parity()).added_to(outcome) for name, outcome in outcomes.items()}
        spawn = _check_spawn(call, say)
        outcomes["spawn"] = verdicts.of_spawn(spawn)
    title = call.title
    applied = [name for name in trials if outcomes[name].row.verdict != "skipped"]
    rows = tuple(
        dataclasses.replace(outcome.row, steps=trials[name].steps if name in applied else None)
        for name, outcome in outcomes.items()
    )
    findings = tuple(finding for finding in verdicts.findings(outcomes) if finding.kind not in ignore)
    return Comparison(
        title,
        trials,
        findings,
        verdicts.summary(title, rows),
        rows,
        spawn,
        steps=parity.steps,
        first_difference=parity.first,
        notes=parity.notes,
        _points=parity.points,
    )


def compare_resumed(
    call: Call, runs: Runs, break_at: int, steps: int | None, ignore: Collection[str], *, breaks_trainers: bool
) -> tuple[Comparison, int, bool]:
    """Also the step after which the run was resumed, and whether that was from a save by its own code."""
    with _folders() as new_folder:
        measure = Measure(new_folder(), "unbroken", break_at=break_at, breaks_trainers=breaks_trainers)
        result, step, is_own = resuming.compare(call.title, runs, measure, steps)
    findings = tuple(each for each in result.findings if each.kind not in ignore)
    return dataclasses.replace(result, findings=findings), step, is_own


def _of_a_loop(call: Call, runs: Runs, new_folder: Callable[[], str]) -> tuple[dict[str, Trial], dict[str, Parity]]:
    trials = {"single": runs.plain("single")}
    if trials["single"].outcome == "stopped":
        return trials, {}
    loop = MeasuredLoop(runs, new_folder)
    if (ranks := loop.run.trial).outcome == "stopped":
        return trials | {"ddp": ranks}, {}
    if isinstance(call.target, Script) and any(rank.collectives for rank in ranks.ranks):
        trials["dp"] = Trial(call.title, "dp", "no rank was started", "finished", (), notes=(verdicts.FOR_DDP,))
    else:
        trials["dp"] = runs.plain("dp")
    if trials["dp"].outcome == "stopped":
        return trials, {}
    parity, trials["ddp"] = loop.parity(), loop.run.as_written(runs)
    is_spoiled = trials["ddp"].outcome == "finished" and loop.run.trial.outcome != "finished"
    return trials, {"ddp": verdicts.not_compared(_NOT_MEASURED) if is_spoiled else parity}


def _of_a_module(call: Call, runs: Runs, new_folder: Callable[[], str]) -> tuple[dict[str, Trial], dict[str, Parity]]:
    module, trials, parities = MeasuredModule(runs, new_folder, (call.args, call.kwargs)), {}, {}
    for strategy in verdicts.WHERE:
        if module.run(strategy).trial.outcome != "stopped":
            parities[strategy] = module.parity(strategy)  # first, since the DDP run as written may keep its files
        trials[strategy] = module.run(strategy).as_written(runs)
        if trials[strategy].outcome == "stopped":
            break
    return trials, parities


@contextlib.contextmanager
def _folders() -> Iterator[Callable[[], str]]:
    """Beside the stores, where no rank's write is kept or undone."""
    with stores.for_measures() as root:
        yield lambda: tempfile.mkdtemp(dir=root)


def _check_spawn(call: Call, say: Callable[[str], None]) -> Report | None:
    """What `mp.spawn` or Lightning's `ddp_spawn` would have to send. A script builds its own objects."""
    if isinstance(call.target, Script):
        return None
    check = functools.partial(_check.check, transports=["spawn"], timeout=_SECONDS_FOR_CHECK, progress=say)
    parts = [("variables", _sent(call.target))] if isinstance(call.target, Cell) else call.parts()
    reports = [check(part, name=name) for name, part in parts if not (type(part) in (tuple, dict) and not part)]
    if not reports:
        return None
    # The report keeps the tree of the first part that has something to show.
    shown = next((report for report in reports if report.findings), reports[0])
    others = [finding for report in reports if report is not shown for finding in report.findings]
    return dataclasses.replace(shown, findings=(*shown.findings, *others))


def _sent(cell: Cell) -> dict[str, Any]:
    """A spawned process would import its modules, and not be sent them."""
    return {name: value for name, value in cell.variables.items() if not issubclass(type(value), types.ModuleType)}
