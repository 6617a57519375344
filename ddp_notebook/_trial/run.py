"""One trial from its call to its result."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch

from ddp_notebook import _diagnose
from ddp_notebook._code import frames, sources
from ddp_notebook._diagnose import snapshot
from ddp_notebook._diagnose.faults import stall
from ddp_notebook._diagnose.state.history import Asked, History
from ddp_notebook._environment.versions import versions
from ddp_notebook._findings import Finding
from ddp_notebook._payload import inbound, parcel
from ddp_notebook._payload.outbound import Packed
from ddp_notebook._payload.targets import Call, Script
from ddp_notebook._results.live import Output, Request, View
from ddp_notebook._results.trial import Outcome, Rank, Trial
from ddp_notebook._trial import launch, nodes, shipping, starts, writes
from ddp_notebook._trial.interrupts import Interrupts
from ddp_notebook._trial.launch import Job
from ddp_notebook._trial.loop import Loop
from ddp_notebook._trial.options import Options

_SECONDS_FRESH = 0.25
_SECONDS_FOR_ORPHANS = 0.5  # to be ended by a template or a supervisor, when no link will say that they have been
_UNWATCHED = {
    "ddp": "With watch=False, no probe looked at collectives, replicas, gradients or data.",
    "single": "The probes compare ranks, so none looked at this one process.",
}


def run(call: Call, options: Options, view: View | None) -> Trial:
    seed = starts.choose(is_script=isinstance(call.target, Script)) if options.seed is None else options.seed
    start, seed = starts.start_of(seed), seed if isinstance(seed, str) else int(seed)
    reason = "reaching the nodes" if options.nodes else launch.place_here(options).reason
    title = shipping.title(call.target)
    blank = Trial(title, options.strategy, reason, "running", (), versions=versions(), seed=seed, _is_counted=True)
    if options.strategy == "single" or (options.strategy == "ddp" and not options.watch):
        blank = dataclasses.replace(blank, unwatched=(_UNWATCHED[options.strategy],))
    with parcel.create() as file, writes.of_pickling_hooks() as guard_hooks:
        packed = shipping.pack(call, file, guard_hooks, distributed=options.strategy == "ddp")
        if isinstance(packed, list):
            return _unstarted(blank, "failed", packed)
        with Interrupts() as interrupts:
            while True:
                guarded = writes.Writes(options, has_trainer=packed.contents.has_trainer)
                ended = _attempt(Job(call, options, packed, start, guarded), blank, view, interrupts)
                if isinstance(ended, Trial):
                    return ended
                options = ended


def _attempt(job: Job, blank: Trial, view: View | None, interrupts: Interrupts) -> Trial | Options:
    """The result, or else the options with which to start again."""
    options = job.options

    def goes_on() -> bool:
        return "stop" not in _show(view, blank, ()) and not interrupts.count

    with job.writes.guarding(), contextlib.ExitStack() as exits:
        pause = exits.enter_context(contextlib.ExitStack())  # so that it ends after the links do
        launched = launch.on_nodes(job, exits, goes_on) if options.nodes else launch.here(job, exits)
        if isinstance(launched, list):
            return _unstarted(blank, "failed" if launched else "stopped", launched)
        running = _Running(blank, job, launched, interrupts)
        pause.callback(time.sleep, _SECONDS_FOR_ORPHANS)
        outcome = running.loop.run(options.timeout, lambda output: _show(view, running.recent(), output))
        lost = running.lost()
        if not lost and not any(link.is_open for link in launched.links):
            pause.pop_all()
        if again := _as_the_code_wants(options, running.loop.history):
            job.writes.undo_whatever_was_asked()
            return again
    return job.writes.told_in(running.result(outcome, lost, job.call, job.packed))


def _as_the_code_wants(options: Options, history: History) -> Options | None:
    """Each of these can happen only once."""
    if history.wants_gpus and options.device == "auto":
        return dataclasses.replace(options, device="pretend", is_demanded=True)
    if history.wanted and options.nprocs is None and options.strategy == "ddp" and not options.nodes:
        return dataclasses.replace(options, nprocs=history.wanted.count)
    return None


def _unstarted(blank: Trial, outcome: Outcome, findings: list[Finding]) -> Trial:
    return dataclasses.replace(
        blank, outcome=outcome, findings=tuple(findings), placement="no rank was started", unwatched=()
    )


def _asked(job: Job) -> Asked:
    start, calling = job.start, frames.users_places(frames.outward(sys._getframe()))[:1]
    return Asked(
        job.options.steps,
        isinstance(job.call.target, Script),
        start.states.torch_seed if start.number is None else start.number,
        is_callers_seed=start.number is None,
        frames=tuple(sources.locate_as_typed(*place) for place in calling),
        # A module's loop is ours, and so is its seeding.
        ignore=frozenset(job.options.ignore) | ({"same-randomness"} if _is_a_module(job.call.target) else set()),
    )


def _is_a_module(target: object) -> bool:
    return isinstance(target, torch.nn.Module)


def _show(view: View | None, trial: Trial, output: Sequence[Output]) -> Sequence[Request]:
    if view is None:
        return ()
    view.update(trial, output)
    return view.requests()


class _Running:
    def __init__(self, blank: Trial, job: Job, launched: launch.Launched, interrupts: Interrupts) -> None:
        placed, self._links = launched.placement, launched.links
        backend = placed.backend if blank.strategy == "ddp" else ""
        self._blank = dataclasses.replace(
            blank,
            notes=placed.caveats,
            placement=placed.reason,
            device=placed.device,
            backend=backend,
            _is_rehearsed=placed.is_rehearsed,
        )
        size = sum(len(link.ranks) for link in self._links)
        self._shown = max(size, placed.nprocs)
        self._recent, self._stale_at = self._blank, 0.0
        self.loop = Loop(self._links, _diagnose.Diagnosis(size, _asked(job)), self._shown, interrupts)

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
        return dataclasses.replace(
            self._blank,
            outcome=outcome,
            ranks=tuple(ranks),
            seconds=loop.seconds(),
            notes=(*self._blank.notes, *snapshot.notes(loop.history)),
            steps=min(rank.steps_taken for rank in ranks),
            unwatched=(*self._blank.unwatched, *loop.history.unwatched),
        )

    def lost(self) -> list[Finding]:
        # torchrun starts no rank until all nodes have met, so any node's word will do.
        had_started = any(record.device for record in self.loop.history.ranks)
        return [nodes.lost(link, had_started=had_started) for link in self.loop.lost]

    def result(self, outcome: Outcome, lost: list[Finding], call: Call, packed: Packed) -> Trial:
        history, trial = self.loop.history, self.snapshot(outcome)
        findings = [*self.loop.diagnosis.findings(outcome, lost)]
        unloaded = [entry.failure for record in history.ranks for entry in record.raised if entry.phase == "load"]
        if unloaded and (causes := shipping.explain(call, unloaded[0].missing_module)):
            findings = causes + [finding for finding in findings if finding.kind != "exception"]
        values = [self._value(rank, packed, findings) for rank in range(len(history.ranks))]
        ranks: list[Rank] = [
            dataclasses.replace(rank, log=log.close(), log_file=log.file, value=values[rank.rank % len(values)])
            for rank, log in zip(trial.ranks, self.loop.logs, strict=True)
        ]
        notes = [*trial.notes, *filter(None, [packed.note])]
        if outcome == "timed-out" and not findings and any(map(stall.is_advancing, history.ranks)):
            notes.append(
                "The ranks were still advancing at the time limit. To end a long run well, give steps instead."
            )
        return dataclasses.replace(trial, ranks=tuple(ranks), findings=tuple(findings), notes=tuple(notes))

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
