"""Runs the few ranks that stand for a job: the first, the last, and any without which those cannot go on."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ddp_notebook._estimate import hardware
from ddp_notebook._estimate.hardware import GpuModel
from ddp_notebook._files import stores
from ddp_notebook._payload.targets import Call
from ddp_notebook._protocol import wire
from ddp_notebook._protocol.sizing import Forwarding, Sizing
from ddp_notebook._results.live import Output, Request
from ddp_notebook._results.trial import Trial
from ddp_notebook._results.usage import Usage
from ddp_notebook._trial import Options, run

_NEARLY = 0.99
_LESS: dict[str, tuple[Forwarding, str]] = {
    "stages": ("periods", "The later stages of the training"),
    "periods": ("", "What is due only now and then"),
}


@dataclass(frozen=True)
class SizedRun:
    trial: Trial
    ranks: tuple[int, ...]
    usages: tuple[Usage, ...]  # of those ranks that came to write theirs
    is_stopped: bool  # by the user
    brought_forward: Forwarding
    unmeasured: tuple[str, ...] = ()  # what failed when it was run early, and was then left out

    @property
    def failed_afterwards(self) -> Usage | None:
        """If all that went wrong came after the training's loops were left, as a plot of every epoch's loss would."""
        failed = {each.rank: each for each in self.usages if each.failed_after == "out"}
        errors = [each for each in self.trial.findings if each.severity == "error"]
        is_all = all(each.kind == "exception" and set(each.ranks) <= failed.keys() for each in errors)
        return next(iter(failed.values())) if failed and errors and is_all else None

    def gap(self, failed: Usage, what: str) -> str:
        told = next((each for each in self.trial.findings if failed.rank in each.ranks), None)
        error = " ".join(told.message.partition("\n")[0].split()).rstrip(".") if told else "The program failed"
        where = f" at {told.locations[0]}" if told and told.locations else ""
        return f"{what} could not be measured. {error}{where}, perhaps only since {failed.unfollowed}."


def measure(call: Call, options: Options, gpu: GpuModel | None, say: Callable[[str], None]) -> SizedRun:
    """Memory that grows may be a queue that is still filling, so the code then runs again for longer."""
    done = _with_less_brought_forward(call, options, gpu, _with_ranks_enough(call, options, gpu, say), say)
    further = min((each.growth.steps_to_confirm for each in done.usages if each.growth), default=0)
    if not further or not _has_trained(done) or any(each.refused for each in done.usages):
        return done
    longer = _run_ranks(call, dataclasses.replace(options, steps=further), gpu, done.ranks, say, done.brought_forward)
    if not _has_trained(longer) or len(longer.usages) != len(done.usages):
        return dataclasses.replace(done, is_stopped=longer.trial._is_interrupted)
    if not any(each.growth for each in longer.usages):
        return dataclasses.replace(longer, unmeasured=done.unmeasured)
    growths = (
        each.growth and dataclasses.replace(each.growth, last_step=each.steps if each.steps < further else None)
        for each in longer.usages
    )
    usages = (dataclasses.replace(usage, growth=growth) for usage, growth in zip(done.usages, growths, strict=True))
    return dataclasses.replace(done, usages=tuple(usages))


def _has_trained(done: SizedRun) -> bool:
    return done.trial.ok or bool(done.failed_afterwards)


def _with_less_brought_forward(
    call: Call, options: Options, gpu: GpuModel | None, done: SizedRun, say: Callable[[str], None]
) -> SizedRun:
    """Code may look for what the skipped steps would have left, such as an old checkpoint to remove."""
    failed = next((each for each in done.usages if each.failed_after in _LESS), None)
    if failed is None or done.is_stopped:
        return done
    less, what = _LESS[failed.failed_after]
    again = _run_ranks(call, options, gpu, done.ranks, say, less)
    again = dataclasses.replace(again, unmeasured=(*done.unmeasured, done.gap(failed, what)))
    again = _with_less_brought_forward(call, options, gpu, again, say)
    most, most_before = (max((each.peak for each in one.usages), default=0) for one in (again, done))
    return again if again.is_stopped or most >= _NEARLY * most_before else done


def _with_ranks_enough(call: Call, options: Options, gpu: GpuModel | None, say: Callable[[str], None]) -> SizedRun:
    """The last rank is where data and shards run out. In a pipeline, the last stage of the first rank's does for it."""
    last = (options.nprocs or 1) * options.nnodes - 1
    ranks, has_stages = {0, last}, False
    while True:
        done = _run_ranks(call, options, gpu, tuple(sorted(ranks)), say)
        wanting = [usage for usage in done.usages if usage.wanted]
        if not wanting or done.is_stopped:
            return done
        if not has_stages and any(usage.wants_stages for usage in wanting):
            ranks, has_stages, wanting = {0}, True, [usage for usage in wanting if not usage.rank]
        ranks.update(*(usage.wanted for usage in wanting))


def _run_ranks(
    call: Call,
    options: Options,
    gpu: GpuModel | None,
    ranks: tuple[int, ...],
    say: Callable[[str], None],
    brings_forward: Forwarding = "stages",
) -> SizedRun:
    told = gpu or hardware.USUAL
    with stores.for_measures() as folder:
        folder.mkdir(parents=True, exist_ok=True)
        room = gpu.room if gpu else None
        sizing = Sizing(str(folder), ranks, told.name, told.capacity, room, told.capability, brings_forward)
        trial = run.run(call, dataclasses.replace(options, sizing=sizing), _ProgressLine(say))
        written = (sizing.file(rank) for rank in ranks)
        usages = tuple(wire.loads(Usage, file.read_bytes()) for file in written if file.exists())
        return SizedRun(trial, ranks, usages, trial._is_interrupted, brings_forward)


@dataclass
class _ProgressLine:
    say: Callable[[str], None]

    def update(self, trial: Trial, output: Sequence[Output]) -> None:
        first = next(iter(trial.ranks), None)
        if first is None or first.location is None:
            self.say("starting")
        else:
            self.say(f"step {(first.steps_taken or 0) + 1}, {first.location}: {first.location.source}")

    def requests(self) -> Sequence[Request]:
        return ()

    def close(self, result: Trial | None) -> None:
        """The caller takes the line away."""
