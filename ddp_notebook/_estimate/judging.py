"""From the ranks' figures, and how their run ended, to an `Estimate`."""

import dataclasses
import math
from collections.abc import Iterator

from ddp_notebook._diagnose.faults import exceptions, wording
from ddp_notebook._estimate import fitting, speed
from ddp_notebook._estimate.hardware import GpuModel
from ddp_notebook._estimate.runs import SizedRun
from ddp_notebook._findings import Finding, count, name_ranks
from ddp_notebook._protocol.sizing import STEPS
from ddp_notebook._results.estimate import PARTS, Estimate, gib
from ddp_notebook._results.usage import Usage
from ddp_notebook._trial import Options, launch

_STRAY_BYTES = 2**20  # the numbers that torch's own C++ makes from nothing are taken for a GPU's
_LOG_LINES = 40
_NOT_YOURS = "This may be no fault of your code. A trial of a small model computes real values, and can tell."


def judge(done: SizedRun, options: Options, gpu: GpuModel | None) -> Estimate:
    trial, nprocs = done.trial, options.nprocs or 1
    world_size = nprocs * options.nnodes
    done = dataclasses.replace(done, usages=fitting.with_strays(done.usages, nprocs, gpu))
    fullest = max(done.usages, key=lambda each: (bool(each.refused), each.peak), default=Usage(0))
    endings = list(_endings(done, world_size))
    is_whole, savings = not any(map(_leaves_it_open, endings)), fitting.savings(fullest, gpu)
    findings = [*fitting.out_of_memory(done.usages, fullest, gpu, savings, is_whole=is_whole), *endings]
    growing = max(done.usages, key=lambda each: each.growth.per_step if each.growth else -1, default=fullest)
    findings += fitting.growth(growing, gpu)
    caveats = launch.place_here(options).caveats  # of a trial, and not true of an estimate
    waste = tuple(map(speed.waste, fullest.waste if fullest.steps else ()))
    late = [done.gap(failed, "The rest of the code after the training")] if (failed := done.failed_afterwards) else []
    gaps = (*trial._gaps, *done.unmeasured, *late)
    shown = next((rank for each in endings for rank in each.ranks if rank in done.ranks), fullest.rank)
    return Estimate(
        trial.target,
        nprocs,
        options.nnodes,
        tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        (
            *waste,
            *gaps,
            *_assumptions(done, world_size, gpu),
            *(note for note in trial.notes if note not in caveats),
        ),
        fullest.peak,
        fullest.reserved,
        dict.fromkeys(PARTS, 0) | dict(fullest.parts),
        sum(each.given for each in fullest.exchanges),
        gpu=gpu.name if gpu else "",
        room=gpu.room if gpu else None,
        rank=fullest.rank,
        holders=fullest.holders,
        savings=savings,
        bounds=speed.bounds(fullest, gpu) if fullest.steps else (),
        log="\n".join(trial.ranks[shown].log.splitlines()[-_LOG_LINES:]) if trial.ranks else "",
        versions=trial.versions,
        _is_whole=is_whole,
        _fits=fullest.refused is None,
        _waste=waste,
        _unwatched=gaps,
        _timeline=fullest.timeline,
    )


def _leaves_it_open(finding: Finding) -> bool:
    return finding.severity == "error" or finding.kind == "undecided"


def _endings(done: SizedRun, world_size: int) -> Iterator[Finding]:
    """What kept the run from its steady steps. A failure is the user's only if nothing of ours can have caused it."""
    trial, reasons = done.trial, {each.rank: each.unfollowed for each in done.usages if each.unfollowed}
    told = [each for each in trial.findings if each.kind not in ("nothing-ran", "rank-count") or not done.usages]
    if done.failed_afterwards:
        told = [each for each in told if each.severity != "error"]
        reasons = {each.rank: each.unfollowed for each in done.usages if each.unfollowed and each.failed_after != "out"}
    if trial.outcome in ("timed-out", "stopped"):
        yield _cut_short(done)
        return
    for finding in told:
        reason = next((reasons[rank] for rank in finding.ranks if rank in reasons), "")
        if finding.kind == "killed" and any(trial.ranks[rank].state == "killed" for rank in finding.ranks):
            reason = reason or "native code may have met a tensor that has no content, or filled this machine's memory"
        yield _not_followed(reason, finding) if reason and finding.kind != "undecided" else _for_an_estimate(finding)
    if any(map(_leaves_it_open, told)):
        return
    if reasons or len(done.usages) < len(done.ranks):
        gaps = " ".join(trial._gaps).rstrip(".")
        yield _not_followed(next(iter(reasons.values()), f"a rank ended without its figures. {gaps}".strip(". ")), None)
    else:
        yield from _too_little(done, world_size)


def _for_an_estimate(finding: Finding) -> Finding:
    """A trial's advice speaks of what an estimate lacks: a debugger, and real GPUs."""
    if finding.fix == exceptions.INSPECT:
        return dataclasses.replace(
            finding, fix="To look around where it is raised, run a small model in a trial with --pdb."
        )
    if finding.kind == "undecided" and finding.traceback:
        return dataclasses.replace(finding, fix="This is no fault of your code. Turn that part off for the estimate.")
    return finding


def _too_little(done: SizedRun, world_size: int) -> Iterator[Finding]:
    steps = {each.rank: each.steps for each in done.usages}
    idle = [each.rank for each in done.usages if not each.has_computed and not each.steps]
    few = [rank for rank, taken in steps.items() if taken < max(steps.values())]
    uses_gpus = any(each.parts.get("parameters") or each.peak > _STRAY_BYTES for each in done.usages)
    if idle and (len(idle) < len(steps) or uses_gpus):
        yield Finding(
            "nothing-ran",
            "error",
            f"With {count(world_size, 'rank')}, {wording.subject(idle, 'trains', 'train')} on nothing.\nThe code ran "
            "to its end there without a forward pass or an optimizer step.",
            "Check that every rank's share of the data has a batch: there may be fewer files than ranks, or drop_last "
            "may drop all of a small share. Ranks that do train would wait for the others for ever.",
            ranks=tuple(idle),
        )
    elif empty := [each.rank for each in done.usages if each.has_empty_batches]:
        message = (
            f"With {count(world_size, 'rank')}, {wording.subject(empty, 'trains', 'train')} on batches of no samples."
        )
        fix = "Check that the global batch is at least as large as the number of ranks that share it."
        yield Finding("nothing-ran", "error", message, fix, ranks=tuple(empty))
    elif not uses_gpus:
        message = "The code put no tensor on a GPU, so there was nothing to measure."
        fix = 'Move the model and the batches as the real job will, as with .to("cuda"). The GPUs here are pretend.'
        yield Finding("undecided", "warning", message, fix)
    elif few:
        taken = ", and ".join(f"{name_ranks(ranks)} took {number}" for number, ranks in wording.sides(steps).items())
        message = f"With {count(world_size, 'rank')}, they take different numbers of steps: {taken}."
        fix = "Give every rank as many batches, or those with more will wait for the others for ever."
        yield Finding("uneven-data", "warning", message, fix, ranks=tuple(few))
    elif unstepped := next(filter(None, (each.unstepped for each in done.usages)), ""):
        message = f"{unstepped}\nIf it steps later, its state and its passes need more than was measured."
        yield Finding("undecided", "warning", message, "Have it step from the start, and estimate again.")
    elif not max(steps.values()):
        message = "No torch.optim optimizer was stepped, so the figures have no optimizer's state in them."
        yield Finding("nothing-ran", "warning", message, "If the code should train, check that it reaches its step.")


def _not_followed(reason: str, failure: Finding | None) -> Finding:
    message = f"The program could not be followed to its end, since {reason}."
    if failure is None:
        return Finding("undecided", "warning", message, _NOT_YOURS)
    changes = {
        "kind": "undecided",
        "severity": "warning",
        "message": f"{message}\n{failure.message}",
        "fix": _NOT_YOURS,
    }
    return dataclasses.replace(failure, **changes)  # type: ignore[arg-type]


def _cut_short(done: SizedRun) -> Finding:
    ranks = (done.trial.ranks[rank] for rank in done.ranks if done.trial.ranks)
    frames = [each.location for each in ranks if each.location][:1]
    how = "ran out of time" if done.trial.outcome == "timed-out" else "was stopped"
    return Finding(
        "undecided",
        "warning",
        f"The estimate {how}{wording.at(frames)}, before the steps were steady.{wording.quote(frames)}",
        "Give it longer. Loading data takes its real time, and a loop that waits for a value may never see it.",
        locations=tuple(frames),
    )


def _assumptions(done: SizedRun, world_size: int, gpu: GpuModel | None) -> Iterator[str]:
    if not any(each.peak for each in done.usages):
        return
    steps = max(each.steps for each in done.usages)
    others = " The others were taken to be like them." * (len(done.ranks) < world_size)
    yield (
        f"{wording.sentence(name_ranks(done.ranks))} of {world_size:,} ran {count(steps, 'step')}, on large tensors "
        f"that have no content.{others} A later batch with longer samples would need more, and so may code that "
        "did not run, such as a stage of training that waits for a metric."
    )
    if (shapes := max((sorted(set(each.samples), key=math.prod) for each in done.usages), key=len))[1:]:
        yield (
            f"Samples differed in shape, from {list(shapes[0])} to {list(shapes[-1])}, and longer ones may follow. "
            "To be sure that it fits, pad every sample to the longest that you allow."
        )
    if 0 < steps < STEPS:
        yield f"The code ended after {count(steps, 'step')}. It takes {STEPS} to see whether memory grows."
    if gpu:
        yield (
            f"Of the GPU's {gib(gpu.capacity)}, {gib(gpu.capacity - gpu.room)} is set aside for CUDA and NCCL "
            "themselves. That is in neither the peak nor what is reserved."
        )
    yield from dict.fromkeys(text for each in done.usages for text in each.assumptions)
