"""Runs one target on a single device, under DP and under DDP, and sets the outcomes side by side."""

import contextlib
import dataclasses
import functools
import tempfile
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

import torch

from ddp_notebook import _check
from ddp_notebook._compare import loops, numbers, resuming, verdicts
from ddp_notebook._files import stores
from ddp_notebook._payload.targets import Call, Cell, Script
from ddp_notebook._protocol.measures import Measure
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial
from ddp_notebook._training.gradients import PLAN, Plan

_SECONDS_FOR_CHECK = 60


class Runs(Protocol):
    @property
    def undoes(self) -> bool:
        """Whether even the DDP run's files are sure to be put back."""

    def plain(self, strategy: str, kwargs: Mapping[str, Any], *, is_repeat: bool = False) -> Trial:
        """A repeat only measures an earlier run again."""

    def measured(self, measure: Measure, steps: int | None) -> Trial: ...


def compare(call: Call, runs: Runs, say: Callable[[str], None], ignore: Collection[str]) -> Comparison:
    is_module = isinstance(call.target, torch.nn.Module)
    trials: dict[str, Trial] = {}
    parity = loops.Parity()
    for strategy in verdicts.WHERE:
        if strategy == "ddp" and not is_module:
            with _folders() as new_folder:
                loop = loops.MeasuredLoop(runs.measured, new_folder)
                parity = loop.parity()
            trials[strategy] = (
                loop.trial if loop.is_as_written(undoes=runs.undoes) else runs.plain(strategy, call.kwargs)
            )
            if trials[strategy].outcome == "finished" and loop.trial.outcome != "finished":
                parity = loops.Parity(
                    notes=("The numbers were not compared, since the run that measured them failed.",)
                )
        else:
            trials[strategy] = runs.plain(strategy, {**call.kwargs, PLAN: Plan()} if is_module else call.kwargs)
        if trials[strategy].outcome == "stopped":
            break
    outcomes = {strategy: verdicts.of_trial(strategy, trials, is_module) for strategy in verdicts.WHERE}
    spawn = None
    if all(trial.outcome != "stopped" for trial in trials.values()):
        if is_module:

            @functools.cache
            def calm(strategy: str, nprocs: int) -> Trial:
                return runs.plain(strategy, {**call.kwargs, PLAN: Plan(calm=True, nprocs=nprocs)}, is_repeat=True)

            outcomes = {name: numbers.add_to(outcome, trials, calm) for name, outcome in outcomes.items()}
            parity = numbers.parity(trials, outcomes)
        else:
            outcomes["ddp"] = parity.added_to(outcomes["ddp"])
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


def compare_resumed(call: Call, runs: Runs, break_at: int, steps: int | None, ignore: Collection[str]) -> Comparison:
    with _folders() as new_folder:
        result = resuming.compare(call.title, runs.measured, new_folder(), break_at, steps)
    return dataclasses.replace(result, findings=tuple(each for each in result.findings if each.kind not in ignore))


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
