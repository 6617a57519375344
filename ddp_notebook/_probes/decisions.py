"""Reports the values that pick a checkpoint, a learning rate or an end, and what becomes of a sharded validation."""

import collections
import numbers
from typing import Any

import torch

from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.metrics import Decided, Matter, Padded
from ddp_notebook._diagnose.faults.mismatch import Steered, SyncedLog
from ddp_notebook._internals import torch_distributed
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._probes import backlog
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.loaders import Loaders
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import callers, calls, listeners
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.metrics import metrics
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_MOST_DECISIONS, _MOST_NAMES, _MOST_SUMS, _LARGEST_SUM = 8, 1024, 32, 64
_NEGLIGIBLE = 0.005  # of a data set, in padding


class Metrics(Listener):
    name = "metric"

    def __init__(self) -> None:
        self._loaders = listeners.the(Loaders)
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._logged_at: dict[str, int] = {}
        self._reduced = 0  # the last pass over a loader, since whose start the code has made a collective
        self._sums = 0

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), self._loaders]

    @run.cell_began.hear
    def _begin_again(self) -> None:
        self._counts.clear()

    @metrics.logged.hear
    def _on_log(self, name: str, is_synced: bool) -> None:
        if name not in self._logged_at and len(self._logged_at) < _MOST_NAMES:
            self._logged_at[name] = threads.site()
            if is_synced:
                outbox.post(SyncedLog(name, self._logged_at[name]))

    @metrics.decided.hear
    def _on_decision(self, matter: Matter, name: str, value: Any, advice: str) -> None:
        """The code is about to compare the value, so reading it makes a GPU wait no longer."""
        is_number = isinstance(value, numbers.Real) or (is_plain(value) and value.numel() == 1)
        if is_number and (number := self._count(matter, name)):
            sites = self._logged_at.get(name, 0), threads.site()
            value = value.detach() if isinstance(value, torch.Tensor) else value
            outbox.post(Decided(matter, name, number, float(value), sites, advice))

    @metrics.steered.hear
    def _on_steering(self, flag: str) -> None:
        if frames.runs_users_code(callers.innermost()):
            outbox.post(Steered(flag, threads.site(), steps.total))

    def _count(self, matter: Matter, name: str) -> int:
        """0 once there have been enough."""
        self._counts[matter, name] += 1
        return count if (count := self._counts[matter, name]) <= _MOST_DECISIONS else 0

    @calls.plateau_judging.hear
    def _on_plateau(self, scheduler: object, value: object = None, *options: object) -> None:
        self._on_decision("schedule", "", value, "")

    @collectives.exchanging.hear
    def _on_exchange(self, exchange: CollectiveCall) -> None:
        if "barrier" in exchange.primitive:
            return
        if self._reduced != self._loaders.started:
            self._reduced, self._sums = self._loaders.started, 0
        passing = self._loaders.evaluated
        if exchange.primitive not in ("all_reduce", "reduce") or not passing or not (division := passing.division):
            return
        counted, self._sums = division.share * division.replicas, self._sums + 1
        if division.share < 2 or counted <= division.size * (1 + _NEGLIGIBLE) or self._sums > _MOST_SUMS:
            return
        if torch_distributed.reduction_name(exchange.arguments["reduce_op"]) not in ("SUM", "AVG", ""):
            return
        small = [tensor for tensor in exchange.given if is_plain(tensor) and tensor.numel() <= _LARGEST_SUM]
        matches = [(tensor.detach() == passing.samples).any() for tensor in small]
        is_counted = Reading(matches, lambda: any(map(bool, matches)))
        event = Padded(counted, division.size, (threads.site(exchange.stack), *passing.sites))
        backlog.after([is_counted], self, lambda: outbox.post(event) if is_counted.value else None)
