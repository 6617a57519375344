"""One trial from its call to its result."""

import contextlib
import dataclasses
import sys
import time

import torch

from ddp_notebook import _diagnose
from ddp_notebook._code import frames, sources
from ddp_notebook._diagnose.state.history import Asked, History
from ddp_notebook._environment.versions import versions
from ddp_notebook._findings import Finding
from ddp_notebook._payload.targets import Call, Script
from ddp_notebook._protocol.state import Start
from ddp_notebook._results.live import View
from ddp_notebook._results.trial import Outcome, Trial
from ddp_notebook._trial import launch, running, shipping, starts, writes
from ddp_notebook._trial.interrupts import Interrupts
from ddp_notebook._trial.launch import Job
from ddp_notebook._trial.loop import Loop
from ddp_notebook._trial.options import Options

_SECONDS_FOR_ORPHANS = 0.5  # to be ended by a template or a supervisor, when no link will say that they have been
_ALONE = "The script starts only one rank, so nothing that needs two was tried."
_UNWATCHED = {
    "ddp": "With watch=False, collectives, replicas, gradients and data were not checked.",
    "single": "The checks compare ranks, so none was made of this one process.",
}


def run(call: Call, options: Options, view: View | None) -> Trial:
    start, blank = begin(call.title, options, is_script=isinstance(call.target, Script))
    with shipping.packed(call, distributed=options.strategy == "ddp") as packed:
        if isinstance(packed, list):
            return unstarted(blank, "failed", packed)
        with Interrupts() as interrupts:
            while True:
                guarded = writes.Writes(options, has_trainer=packed.contents.has_trainer)
                ended = _attempt(Job(call, options, packed, start, guarded), blank, view, interrupts)
                if isinstance(ended, Trial):
                    return dataclasses.replace(ended, _is_interrupted=bool(interrupts.count))
                if ended.nprocs == 1 and options.nprocs is None:
                    blank = dataclasses.replace(blank, unwatched=(*blank.unwatched, _ALONE))
                options = ended


def begin(title: str, options: Options, *, is_script: bool = False) -> tuple[Start, Trial]:
    """The ranks' random start, and the trial before any of them has one."""
    seed = starts.choose(is_script=is_script) if options.seed is None else options.seed
    start, seed = starts.start_of(seed), seed if isinstance(seed, str) else int(seed)
    reason = "reaching the nodes" if options.nodes else launch.place_here(options).reason
    nnodes = len(options.nodes or ()) or options.played_nodes
    blank = Trial(title, options.strategy, reason, "running", (), versions=versions(), seed=seed, nnodes=nnodes)
    if options.strategy == "single" or (options.strategy == "ddp" and not options.watch):
        chosen = (_UNWATCHED[options.strategy],)
        blank = dataclasses.replace(blank, unwatched=chosen, _turned_off=chosen)
    return start, blank


def _attempt(job: Job, blank: Trial, view: View | None, interrupts: Interrupts) -> Trial | Options:
    """The result, or else the options with which to start again."""
    options = job.options

    def goes_on() -> bool:
        if "stop" in running.show(view, blank, ()):
            interrupts.note_stop()
        return not interrupts.count

    with job.writes.guarding(), contextlib.ExitStack() as exits:
        pause = exits.enter_context(contextlib.ExitStack())  # so that it ends after the links do
        launched = launch.on_nodes(job, exits, goes_on) if options.nodes else launch.here(job, exits)
        if isinstance(launched, list):
            return unstarted(blank, "failed" if launched else "stopped", launched)
        size = 1 + max(rank for link in launched.links for rank in link.ranks)
        diagnosis = _diagnose.Diagnosis(size, asked(job))
        loop = Loop(launched.links, diagnosis, max(size, launched.placement.nprocs), interrupts)
        followed = running.Running(blank, launched, loop)
        pause.callback(time.sleep, _SECONDS_FOR_ORPHANS)
        outcome, lost = followed.follow(options.timeout, view), followed.lost()
        if not lost and not any(link.is_open for link in launched.links):
            pause.pop_all()
        if again := _as_the_code_wants(options, loop.history):
            job.writes.undo_whatever_was_asked()
            return again
    return job.writes.told_in(followed.result(outcome, lost, job.call, [job.packed.classes] * size, job.packed.note))


def _as_the_code_wants(options: Options, history: History) -> Options | None:
    """Each of these can happen only once."""
    is_one_for_each_gpu = history.wanted and history.wanted.count == 1 and history.looked_for_gpus
    if (history.wants_gpus or is_one_for_each_gpu) and options.device == "auto":
        return dataclasses.replace(options, device="pretend", is_demanded=True)
    is_one_machine = not options.nodes and options.nnodes == 1
    if history.wanted and options.nprocs is None and options.strategy == "ddp" and is_one_machine:
        return dataclasses.replace(options, nprocs=history.wanted.count)
    return None


def unstarted(blank: Trial, outcome: Outcome, findings: list[Finding]) -> Trial:
    return dataclasses.replace(
        blank, outcome=outcome, findings=tuple(findings), placement="no rank was started", unwatched=()
    )


def asked(job: Job) -> Asked:
    start, calling = job.start, frames.users_places(frames.outward(sys._getframe()))[:1]
    return Asked(
        job.options.steps,
        isinstance(job.call.target, Script),
        start.states.torch_seed if start.number is None else start.number,
        is_callers_seed=start.number is None,
        frames=tuple(sources.locate_as_typed(*place) for place in calling),
        # A module's loop is ours, and so is its seeding.
        ignore=frozenset(job.options.ignore) | ({"same-randomness"} if _is_a_module(job.call.target) else set()),
        played_nodes=job.options.played_nodes,
    )


def _is_a_module(target: object) -> bool:
    return isinstance(target, torch.nn.Module)
