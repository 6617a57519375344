"""Turns what a loop has heard into snapshots of a trial, and in the end its result."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from ddp_notebook._diagnose import snapshot
from ddp_notebook._diagnose.faults import stall
from ddp_notebook._findings import Finding
from ddp_notebook._payload import inbound
from ddp_notebook._payload.targets import Call
from ddp_notebook._results.live import Output, Request, View
from ddp_notebook._results.trial import Outcome, Rank, Trial
from ddp_notebook._trial import nodes, shipping
from ddp_notebook._trial.launch import Launched
from ddp_notebook._trial.loop import Loop

Classes = Sequence[type | None]  # that a rank was sent by value
_SECONDS_FRESH = 0.25
_SECONDS_UNSEEN = 0.05  # a live cell that ends so soon needs no snapshot but its result


def show(view: View | None, trial: Trial, output: Sequence[Output]) -> Sequence[Request]:
    if view is None:
        return ()
    view.update(trial, output)
    return view.requests()


class Running:
    def __init__(self, blank: Trial, launched: Launched, loop: Loop) -> None:
        self._links = launched.links
        self._placed = placed = launched.placement
        backend = placed.backend if blank.strategy == "ddp" else ""
        self._blank = dataclasses.replace(
            blank,
            notes=placed.caveats,
            placement=placed.reason,
            device=placed.device,
            backend=backend,
            _is_rehearsed=placed.is_rehearsed,
        )
        self._recent, self._stale_at, self.loop = self._blank, time.monotonic() + _SECONDS_UNSEEN, loop

    def follow(self, timeout: float | None, view: View | None) -> Outcome:
        return self.loop.run(timeout, lambda output: show(view, self.recent(), output))

    def recent(self) -> Trial:
        """Making a snapshot takes a core from the ranks, so one serves for a moment."""
        if self.loop.prompts.open is not self._recent._prompt or time.monotonic() >= self._stale_at:
            self._recent, self._stale_at = self.snapshot(), time.monotonic() + _SECONDS_FRESH
        return self._recent

    def snapshot(self, outcome: Outcome = "running") -> Trial:
        loop = self.loop
        ranks = snapshot.ranks(loop.history, final=outcome != "running")
        for link in self._links:
            for rank in link.ranks:
                gone: dict[str, Any] = {"state": "lost"} if link in loop.lost else {}
                stacks = tuple(dataclasses.replace(s, seconds=loop.seconds_at(rank, s)) for s in ranks[rank].stacks)
                played = f"node {rank // self._placed.nprocs} (pretend)" * (self._placed.played_nodes > 1)
                ranks[rank] = dataclasses.replace(
                    ranks[rank], node=link.node or played, seconds=loop.seconds(rank), stacks=stacks, **gone
                )
        # Replicas are threads of one process.
        ranks += [dataclasses.replace(ranks[0], rank=replica) for replica in range(len(ranks), len(loop.logs))]
        return dataclasses.replace(
            self._blank,
            outcome=outcome,
            ranks=tuple(ranks),
            seconds=loop.seconds(),
            notes=(*self._blank.notes, *snapshot.notes(loop.history)),
            steps=min(record.steps for record in loop.history.ranks),
            unwatched=(*self._blank.unwatched, *loop.history.unwatched),
            lived=loop.history.life.stages,
            unreached=loop.history.life.unreached,
            _prompt=loop.prompts.open,
        )

    def lost(self) -> list[Finding]:
        # torchrun starts no rank until all nodes have met, so any node's word will do.
        had_started = any(record.device for record in self.loop.history.ranks)
        return [nodes.lost(link, had_started=had_started) for link in self.loop.lost]

    def result(
        self, outcome: Outcome, lost: list[Finding], call: Call | None, classes: Sequence[Classes], note: str
    ) -> Trial:
        findings = [*self.loop.diagnosis.findings(outcome, lost)]  # first, since it may add to what is unwatched
        history, trial = self.loop.history, self.snapshot(outcome)
        unloaded = [entry.failure for record in history.ranks for entry in record.raised if entry.phase == "load"]
        if unloaded and call and (causes := shipping.explain(call, unloaded[0].missing_module)):
            findings = causes + [finding for finding in findings if finding.kind != "exception"]
        values = [self._value(rank, own, findings) for rank, own in enumerate(classes)]
        ranks: list[Rank] = [
            dataclasses.replace(rank, log=log.close(), log_file=log.file, value=values[rank.rank % len(values)])
            for rank, log in zip(trial.ranks, self.loop.logs, strict=True)
        ]
        notes = [*trial.notes, *filter(None, [note])]
        if outcome == "timed-out" and not findings and any(map(stall.is_advancing, history.ranks)):
            notes.append(
                "The ranks were still advancing at the time limit. To end a long run well, give steps instead."
            )
        return dataclasses.replace(trial, ranks=tuple(ranks), findings=tuple(findings), notes=tuple(notes))

    def _value(self, rank: int, classes: Classes, findings: list[Finding]) -> Any:
        data = b"".join(self.loop.values[rank])
        self.loop.values[rank].clear()
        if not data or self.loop.history.ranks[rank].returned is None:
            return None
        try:
            return inbound.unpack(data, classes)
        except Exception as error:  # the user's __setstate__ ran
            message = f"Rank {rank}'s return value cannot be loaded in the notebook: {type(error).__name__}: {error}"
            fix = "Return plain data, such as numbers, lists and a state_dict()."
            findings.append(Finding("unshippable", "error", message, fix, paths=("value",), ranks=(rank,)))
            return None
