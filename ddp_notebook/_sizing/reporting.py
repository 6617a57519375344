"""Writes down what a rank used when its code has ended, and ends a run that would never come to a figure."""

import dataclasses
import os
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

import psutil

from ddp_notebook._code import frames
from ddp_notebook._environment import machine
from ddp_notebook._pretend_gpus import gaps, marks
from ddp_notebook._protocol import outbox, wire
from ddp_notebook._protocol.events import WantsRanks
from ddp_notebook._protocol.sizing import Sizing
from ddp_notebook._results.usage import Usage
from ddp_notebook._sizing import memory, savings, traffic
from ddp_notebook._sizing.evaluations import Evaluations
from ddp_notebook._sizing.hollow import Unfollowed
from ddp_notebook._sizing.roles import Roles
from ddp_notebook._sizing.trace import MemoryTrace, at
from ddp_notebook._sizing.waiting import WaitingWeights
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.epoch_cut import epoch_cut
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_MOST_PASSES = 1024  # with no optimizer step
_SHARE_OF_MEMORY = 0.75  # of what the machine has free, for all ranks together
_SECONDS_BETWEEN_LOOKS = 0.1


class UsageReporter(Listener):
    name = "estimate"

    def __init__(self, sizing: Sizing, trace: MemoryTrace, roles: Roles, plain_steps: int) -> None:
        self._sizing, self._trace, self._roles, self._plain_steps = sizing, trace, roles, plain_steps
        self._evaluations, self._waiting = Evaluations(trace).start(), WaitingWeights(trace).start()
        self._epoch_steps: int | None = None
        self._rank, self._world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._ranks_per_node = int(os.environ["LOCAL_WORLD_SIZE"])

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), self._roles]

    def install(self) -> None:
        threading.Thread(target=self._guard_the_machine, name="ddp_notebook memory", daemon=True).start()

    def ask_for(self, ranks: Sequence[int], are_stages: bool) -> NoReturn:
        self._give_up(Usage(self._rank, wanted=tuple(ranks), wants_stages=are_stages))

    @backward.ended.hear
    def _after_backward(self) -> None:
        if self._trace.steps[-1].passes >= _MOST_PASSES:
            reason = f"it made {_MOST_PASSES:,} backward passes and stepped no torch.optim optimizer"
            self._give_up(dataclasses.replace(self._usage(), unfollowed=reason))

    @steps.counted.hear
    def _note_the_first_epoch(self) -> None:
        if steps.count > self._plain_steps:
            return
        first = (own for own in epoch_cut.passes.values() if not own.steps_before and not own.is_over)
        self._epoch_steps = min((own.length // own.pace for own in first if own.length and own.pace), default=None)

    @run.closing.hear
    def _report(self, failed: bool) -> None:
        ours = filter(None, map(_why_ours, gaps.with_causes(sys.exc_info()[1])))
        reason = next(ours, self._trace.doubt) if failed else ""
        steered = self._trace.steered if reason and reason == self._trace.doubt else ""
        self._write(dataclasses.replace(self._usage(), unfollowed=reason, failed_after=steered))

    def _usage(self) -> Usage:
        trace, roles = self._trace, self._roles
        self._evaluations.add_what_was_left_out()
        usage = Usage(self._rank, len(trace.steps) - 1, roles.has_computed, assumptions=tuple(trace.assumptions))
        if not trace.on_gpus():
            return usage
        profile = memory.MemoryProfile(trace, self._plain_steps)
        (reserved, refused), step = profile.reserved(self._sizing.room), trace.steps[profile.steady - 1]
        self._waiting.assume_frozen(profile.peak.total)
        return dataclasses.replace(
            usage,
            assumptions=tuple(trace.assumptions),
            unstepped=self._waiting.unstepped(profile.peak.total),
            peak=profile.peak.total,
            reserved=reserved,
            parts=profile.parts(),
            at_peak=memory.request(profile.peak.allocation),
            refused=memory.request(refused) if refused else None,
            on_first_gpu=marks.peak[0] if self._rank % self._ranks_per_node and trace.sees_first_gpu() else 0,
            holders=profile.holders(),
            timeline=profile.timeline(),
            peaks_after=savings.peaks_after(profile, self._world_size, roles),
            samples=roles.sample_shapes(),
            has_empty_batches=bool(roles.sample_shapes()) and not roles.largest_batch,
            layers=", ".join(roles.layers()),
            growth=profile.growth(roles.kept_graphs, self._epoch_steps),
            exchanges=traffic.exchanges(step, self._ranks_per_node),
            operations=dict(+step.operations),
            waste=tuple(traffic.waste(step)),
        )

    def _guard_the_machine(self) -> None:
        """NumPy and native code fill real memory, and may copy a tensor that has no content."""
        process = psutil.Process()
        most = _private(process) + machine.available_memory() * _SHARE_OF_MEMORY / len(self._sizing.ranks)
        while _private(process) < most:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        with frames.reading_other_threads():
            places = frames.users_places(frames.main_stack())
        self._write(Usage(self._rank, unfollowed=f"it fills this machine's own memory{at(next(iter(places), None))}"))
        os._exit(1)

    def _give_up(self, usage: Usage) -> NoReturn:
        self._write(usage)
        outbox.send(WantsRanks(len(usage.wanted), frames.users()))  # which ends the run at once
        os._exit(1)

    def _write(self, usage: Usage) -> None:
        """The rank may be ended at any moment, and half a file must not be read."""
        file = self._sizing.file(self._rank)
        (draft := file.with_suffix(".part")).write_bytes(wire.dumps(usage))
        draft.replace(file)


def _why_ours(error: BaseException) -> str:
    if isinstance(error, Unfollowed):
        return str(error)
    stack = [gaps.module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return "the estimate itself failed" if stack and gaps.is_in(stack[-1], (str(__package__),)) else ""


def _private(process: psutil.Process) -> int:
    used = process.memory_info()
    return int(used.rss - getattr(used, "shared", 0))
