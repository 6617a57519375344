"""Gives a job's events to a `Diagnosis`, and makes the `Trial`."""

import os
import re
from dataclasses import replace

from ddp_notebook import _diagnose
from ddp_notebook._diagnose import snapshot
from ddp_notebook._diagnose.faults import left_waiting
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding
from ddp_notebook._post_mortem.job import OutsideJob
from ddp_notebook._post_mortem.logs import endings
from ddp_notebook._protocol.events import Raised
from ddp_notebook._results.trial import Outcome, Rank, Trial

# The name comes from a log, and goes into a command. A magic would run what stands in braces, even inside quotes.
_PLAIN_SCRIPT = re.compile(r"(?!-)[\w./+-]+\.py")
_GPU_SIZE = re.compile(r"total capac\w+ of ([\d.]+) GiB|([\d.]+) GiB total capacity")
_FEW_RANKS, _LONGEST_QUOTE = 8, 200
_OUTCOMES: dict[str, Outcome] = {"undecided": "unknown", "stall": "timed-out", "collective-mismatch": "deadlocked"}


def reach(job: OutsideJob) -> Trial:
    diagnosis = _diagnose.Diagnosis(max(job.size, 1))
    for rank, event in job.events:
        diagnosis.add(rank, event)
    for rank in set(range(job.size)) - job.heard:
        diagnosis.add(rank, left_waiting.Unheard())
    assert job.blank
    first, *others = endings.with_oom_kill(diagnosis.findings("failed", job.findings), job.oom_kill) or [job.blank]
    if first.kind == "stall" and (said := job.logs.get(first.ranks[0] if first.ranks else -1, "").strip()):
        last = said.rpartition("\n")[2].strip()[:_LONGEST_QUOTE]
        first = replace(first, message=f"{first.message}\n\nThe last line of rank {first.ranks[0]} is:\n    {last}")
    waits = {rank: event for rank, event in job.events if isinstance(event, left_waiting.Waited)}
    ranks = snapshot.ranks(diagnosis.history, final=True)[: job.size]
    return Trial(
        job.title,
        "ddp",
        "read from " + " and ".join(job.sources),
        "running" if job.is_running else _OUTCOMES.get(first.kind, "failed"),
        tuple(_completed(rank, job, waits.get(rank.rank), diagnosis.history) for rank in ranks),
        (replace(first, fix=f"{first.fix}\n{_how_to_try(first, job)}"), *others),
        device="",
        notes=(*snapshot.notes(diagnosis.history), *job.notes),
        _is_from_outside=True,
    )


def _completed(rank: Rank, job: OutsideJob, wait: left_waiting.Waited | None, history: History) -> Rank:
    is_spread = len(set(job.nodes.values())) > 1
    rank = replace(
        rank, log=job.logs.get(rank.rank, ""), node=job.nodes.get(rank.rank, "") * is_spread, steps_taken=None
    )
    if wait and rank.state != "killed":
        frames = history.ranks[rank.rank].at(wait.call.site)
        state = rank.state if rank.state == "failed" else "waiting"
        return replace(rank, state=state, activity=left_waiting.describe(wait), location=next(iter(frames), None))
    if rank.state == "starting" and (parted := next((each for each in rank.collectives if each.parted), None)):
        return replace(rank, state="waiting", activity=f"entered {parted.operation}", location=parted.location)
    if rank.state == "starting":
        return replace(rank, state="running" if job.is_running and rank.rank in job.heard else "unknown")
    return rank


def _how_to_try(finding: Finding, job: OutsideJob) -> str:
    is_known = _PLAIN_SCRIPT.fullmatch(job.script) and "-packages/" not in job.script
    script = os.path.basename(job.script) if is_known and not os.path.isfile(job.script) else job.script
    script = script if is_known and not script.startswith("-") else "train.py"
    ranks = f"-n {job.size if 2 <= job.size <= _FEW_RANKS else 4}"
    raised = (event.failure for _, event in job.events if isinstance(event, Raised))
    said = next((failure.message for failure in raised if failure.traceback == finding.traceback), finding.traceback)
    purpose, magic, command, flags = "try it on this machine", "trial", "run", f"{ranks} --timeout 600"
    if finding.raised and (gpu := _GPU_SIZE.search(said)):
        purpose, magic, command = "see what takes the memory, with no GPU", "estimate", "estimate"
        flags = f"{f'-n {job.size} ' * (job.size > 1)}--gpu {gpu[1] or gpu[2]}"
    elif finding.kind == "exception":
        flags = f"{ranks} --pdb"
    elif finding.kind == "killed" and finding.fix == endings.RESUME:
        purpose, magic, command = "see whether it resumes where it stopped", "compare", "compare"
        flags = f"{ranks} --resume-at 3 --steps 6"
    own = "the script's arguments" if script != "train.py" or is_known else "your script and its arguments"
    return (
        f"To {purpose}, run one of these with {own}:\n"
        f"    %ddp_{magic} {flags} {script}\n    ddp-notebook {command} {flags} {script}"
    )
