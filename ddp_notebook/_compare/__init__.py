"""Runs one target on a single device, under DP and under DDP, and sets the outcomes side by side."""

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ddp_notebook import _check
from ddp_notebook._compare import numbers, verdicts
from ddp_notebook._payload.targets import Call, Cell, Script
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial
from ddp_notebook._training.gradients import PLAN, Plan
from ddp_notebook._trial import shipping

# Takes the strategy, the target's keyword arguments, and whether the run only measures an earlier one again.
RunTrial = Callable[[str, Mapping[str, Any], bool], Trial]
_SECONDS_FOR_CHECK = 60


def compare(call: Call, run: RunTrial, say: Callable[[str], None]) -> Comparison:
    is_module = isinstance(call.target, torch.nn.Module)
    trials: dict[str, Trial] = {}
    for strategy in verdicts.WHERE:
        trials[strategy] = run(strategy, {**call.kwargs, PLAN: Plan()} if is_module else call.kwargs, False)
        if trials[strategy].outcome == "stopped":
            break
    outcomes = {strategy: verdicts.of_trial(strategy, trials, is_module) for strategy in verdicts.WHERE}
    if all(trial.outcome != "stopped" for trial in trials.values()):
        if is_module:

            @functools.cache
            def calm(strategy: str, nprocs: int) -> Trial:
                return run(strategy, {**call.kwargs, PLAN: Plan(calm=True, nprocs=nprocs)}, True)

            outcomes = {name: numbers.add_to(outcome, trials, calm) for name, outcome in outcomes.items()}
        spawn = _check_spawn(call, say)
        outcomes["spawn"] = verdicts.of_spawn(spawn)
    else:
        spawn = None
    title = shipping.title(call.target)
    applied = [name for name in trials if outcomes[name].row.verdict != "skipped"]
    rows = tuple(
        dataclasses.replace(outcome.row, steps=trials[name].steps if name in applied else None)
        for name, outcome in outcomes.items()
    )
    steps = min((trials[name].steps for name in applied), default=0)
    return Comparison(
        title, trials, verdicts.findings(outcomes), verdicts.summary(title, rows), rows, spawn, steps=steps
    )


def _check_spawn(call: Call, say: Callable[[str], None]) -> Report | None:
    """What `mp.spawn` or Lightning's `ddp_spawn` would have to send. A script builds its own objects."""
    if isinstance(call.target, Script):
        return None
    check = functools.partial(_check.check, transports=["spawn"], timeout=_SECONDS_FOR_CHECK, progress=say)
    parts = [("variables", _sent(call.target))] if isinstance(call.target, Cell) else shipping.parts(call)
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
