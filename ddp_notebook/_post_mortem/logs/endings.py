"""A job that something outside it ended: a scheduler, the kernel or a person."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddp_notebook._diagnose.faults import deaths
from ddp_notebook._findings import Finding

RESUME = "Save checkpoints as you go, and resume from the newest. If the job ran out of time, ask for more with --time."
_LOAD_LESS = (
    "This is the machine's memory, not the GPU's, and every rank holds its own copy of the model and the data. Ask for "
    "more (--mem in Slurm), use fewer ranks or workers on each machine, or load less at once."
)
_ASK = "Find out who sent it: a closed terminal, scancel, or a scheduler. `sacct -j JOB` shows what Slurm knows."
_MAY_HAVE_HUNG = "The log does not show whether it was still making progress: compare the time of its last lines."


@dataclass(frozen=True)
class Ender:
    what: str
    fix: str
    explains_waits: bool = False  # it takes some ranks alone, and the others then wait for them
    may_follow: bool = False  # launchers also do this once a rank has failed


OOM_KILLER = Ender("The machine ran out of memory, and the system killed a process of the job.", _LOAD_LESS, True)
TIME_LIMIT = Ender(f"Slurm ended the job at its time limit.\n{_MAY_HAVE_HUNG}", RESUME)
PREEMPTION = Ender("Slurm ended the job to give its machines to another, or to queue it again.", RESUME)
NODE_FAILURE = Ender("One of the job's machines failed. That is no fault of your code.", RESUME, True)
CANCELLED = Ender(f"The job was cancelled from outside.\n{_MAY_HAVE_HUNG}", _ASK, may_follow=True)
SIGNALLED = Ender(f"The job was told to end, by a signal from outside.\n{_MAY_HAVE_HUNG}", _ASK, may_follow=True)


def finding_of(ender: Ender, line: str) -> Finding:
    headline, _, rest = ender.what.partition("\n")
    return Finding("killed", "error", f"{headline}\n    {line}\n{rest}".rstrip(), ender.fix)


def death_of_unknown_rank(code: int, line: str) -> Finding:
    name = deaths.signal_name(-code) if code < 0 else ""
    how = f"was killed by {name}" if name else f"exited with code {code}"
    fix = deaths.FIXES.get(name, "Its own words are not in this log. Look for the job's stderr, or its other logs.")
    return Finding("killed", "error", f"A process of the job {how}. The log does not say which rank.\n    {line}", fix)


def with_oom_kill(findings: Sequence[Finding], line: str) -> list[Finding]:
    """A rank that the out-of-memory killer took shows only as killed, so the two are one finding."""
    if not line:
        return list(findings)
    if killed := next((finding for finding in findings if finding.kind == "killed" and finding.ranks), None):
        message = f"{killed.message}\nThe machine had run out of memory:\n    {line}"
        first = replace(killed, message=message, fix=_LOAD_LESS)
    else:
        first = finding_of(OOM_KILLER, line)
    waits = [finding for finding in findings if finding.kind in ("stall", "collective-mismatch", "undecided")]
    if waits:
        first = replace(first, aftermath=waits[0].message)
    return [first, *(finding for finding in findings if finding is not killed and finding not in waits)]
