"""One trial from its call to its result."""

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Sequence
from typing import Any

from ddp_notebook import _diagnose
from ddp_notebook._findings import Finding
from ddp_notebook._payload import inbound
from ddp_notebook._payload.outbound import Packed
from ddp_notebook._rank.targets import Call, Script
from ddp_notebook._results.live import Output, Request, View
from ddp_notebook._results.trial import Outcome, Rank, Trial
from ddp_notebook._results.versions import versions
from ddp_notebook._trial import launch, nodes, shipping, snapshot
from ddp_notebook._trial.interrupts import Interrupts
from ddp_notebook._trial.loop import Loop
from ddp_notebook._trial.options import Options

_SECONDS_FRESH = 0.25


def run(call: Call, options: Options, view: View | None) -> Trial:
    reason = "reaching the nodes" if options.nodes else launch.place_here(options).reason
    blank = Trial(shipping.title(call.target), options.strategy, reason, "running", (), versions=versions())
    packed = shipping.pack(call, distributed=options.strategy == "ddp")
    if isinstance(packed, list):
        return dataclasses.replace(blank, outcome="failed", findings=tuple(packed), placement="no rank was started")
    with Interrupts() as interrupts, contextlib.ExitStack() as exits:

        def goes_on() -> bool:
            return "stop" not in _show(view, blank, ()) and not interrupts.count

        if options.nodes:
            folder = os.path.dirname(call.target.path) if isinstance(call.target, Script) else os.getcwd()
            launched = launch.on_nodes(options, packed, folder, exits, goes_on)
        else:
            launched = launch.here(options, packed, exits)
        if isinstance(launched, list):
            outcome: Outcome = "failed" if launched else "stopped"
            return dataclasses.replace(
                blank, outcome=outcome, findings=tuple(launched), placement="no rank was started"
            )
        running = _Running(blank, launched, interrupts)
        outcome = running.loop.run(options.timeout, lambda output: _show(view, running.recent(), output))
        lost = running.lost()
    return running.result(outcome, lost, call, packed)


def _show(view: View | None, trial: Trial, output: Sequence[Output]) -> Sequence[Request]:
    if view is None:
        return ()
    view.update(trial, output)
    return view.requests()


class _Running:
    def __init__(self, blank: Trial, launched: launch.Launched, interrupts: Interrupts) -> None:
        placed, self._links = launched.placement, launched.links
        backend = placed.backend if blank.strategy == "ddp" else ""
        self._blank = dataclasses.replace(blank, placement=placed.reason, device=placed.device, backend=backend)
        self._shown = placed.nprocs * len(self._links)
        self._recent, self._stale_at = self._blank, 0.0
        self.loop = Loop(self._links, sum(len(link.ranks) for link in self._links), self._shown, interrupts)

    def recent(self) -> Trial:
        """Making a snapshot takes a core from the ranks, so one serves for a moment."""
        is_debugging = any(record.debugging for record in self.loop.history.ranks)
        if is_debugging or time.monotonic() >= self._stale_at:
            self._recent, self._stale_at = self.snapshot(), time.monotonic() + _SECONDS_FRESH
        return self._recent

    def snapshot(self, outcome: Outcome = "running") -> Trial:
        loop = self.loop
        ranks = snapshot.ranks(loop.history, final=outcome != "running")
        for link in self._links:
            for rank in link.ranks:
                gone: dict[str, Any] = {"state": "lost"} if link in loop.lost else {}
                ranks[rank] = dataclasses.replace(ranks[rank], node=link.node, seconds=loop.seconds(rank), **gone)
        # Replicas are threads of one process.
        ranks += [dataclasses.replace(ranks[0], rank=replica) for replica in range(len(ranks), self._shown)]
        notes = snapshot.notes(loop.history)
        return dataclasses.replace(
            self._blank, outcome=outcome, ranks=tuple(ranks), seconds=loop.seconds(), notes=notes
        )

    def lost(self) -> list[Finding]:
        # torchrun starts no rank until all nodes have met, so any node's word will do.
        had_started = any(record.device for record in self.loop.history.ranks)
        return [nodes.lost(link, had_started=had_started) for link in self.loop.lost]

    def result(self, outcome: Outcome, lost: list[Finding], call: Call, packed: Packed) -> Trial:
        history, trial = self.loop.history, self.snapshot(outcome)
        findings = [*_diagnose.diagnose(history, outcome, lost)]
        if unloaded := [entry.failure for record in history.ranks for entry in record.raised if entry.phase == "load"]:
            missing = re.search(r"No module named '([\w.]+)'", unloaded[0].message)
            if causes := shipping.explain(call, missing[1] if missing else ""):
                findings = causes + [finding for finding in findings if finding.kind != "exception"]
        values = [self._value(rank, packed, findings) for rank in range(len(history.ranks))]
        ranks: list[Rank] = [
            dataclasses.replace(rank, log=log.close(), log_file=log.file, value=values[rank.rank % len(values)])
            for rank, log in zip(trial.ranks, self.loop.logs, strict=True)
        ]
        return dataclasses.replace(trial, ranks=tuple(ranks), findings=tuple(findings))

    def _value(self, rank: int, packed: Packed, findings: list[Finding]) -> Any:
        data = b"".join(self.loop.values[rank])
        self.loop.values[rank].clear()
        if not data or self.loop.history.ranks[rank].returned is None:
            return None
        try:
            return inbound.unpack(data, packed.classes)
        except Exception as error:  # the user's __setstate__ ran
            message = f"Rank {rank}'s return value cannot be loaded in the notebook: {type(error).__name__}: {error}"
            fix = "Return plain data, such as numbers, lists and a state_dict()."
            findings.append(Finding("unshippable", "error", message, fix, paths=("value",), ranks=(rank,)))
            return None
