"""`killed`: a rank that ended with no Python exception."""

import signal

from ddp_notebook._diagnose.faults import stall, wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry, Replay, Role
from ddp_notebook._diagnose.state.history import History, RankHistory
from ddp_notebook._findings import Finding, Location, name_ranks

_MAX_FINDINGS = 5
_NATIVE = "Native code crashed. Check the extension or library that this line calls, and the end of the rank's log."
_AT_EXIT = (
    "Native code crashed while the process ended, often in a thread that was still running. Join your threads, and "
    "call dist.destroy_process_group() last. If the results are already saved, os._exit(0) skips the shutdown."
)
FIXES = {
    "SIGKILL": "Most often the system ran out of memory: every rank holds its own copy of the model and the data. "
    "Use fewer ranks or workers, or load less at once. `dmesg` shows whether the out-of-memory killer struck.",
    "SIGBUS": "Most often shared memory is full. Enlarge /dev/shm (docker run --shm-size), or use fewer workers.",
    "SIGTERM": "Something outside asked it to end, such as a scheduler's time limit.",
    "SIGSEGV": _NATIVE,
    "SIGABRT": _NATIVE,
    "SIGILL": _NATIVE,
    "SIGFPE": _NATIVE,
}


class Deaths(Fault):
    role = Role.CAUSE
    replays = {"killed": Replay(r"Signal \d+|Fatal Python error|exitcode\s*: -?[1-9]")}

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history, explained = self.history, inquiry.explained | set(stall.aborted(self.history))
        dead = [rank for rank, record in enumerate(history.ranks) if record.has_died and rank not in explained]
        alike: dict[tuple[int | None, tuple[Location, ...]], list[int]] = {}
        for rank in history.in_order_of_failure(dead):
            record = history.ranks[rank]
            alike.setdefault((record.exited.code if record.exited else None, _last_frames(record)), []).append(rank)
        return [_finding(history, code, frames, ranks) for (code, frames), ranks in list(alike.items())[:_MAX_FINDINGS]]


def _last_frames(record: RankHistory) -> tuple[Location, ...]:
    if record.exited and record.exited.last:
        return record.exited.last.users[::-1]
    if record.returned:
        return ()
    spoke_last = record.recent and not record.steady_beats
    return record.at(record.recent[-1].site if spoke_last else record.beat.site)


def _finding(history: History, code: int | None, frames: tuple[Location, ...], ranks: list[int]) -> Finding:
    record = history.ranks[ranks[0]]
    name = signal_name(-code) if code and code < 0 else ""
    if name:
        how = wording.subject(ranks, "was", "were") + f" killed by {name}"
    else:
        how = f"{name_ranks(ranks)} " + (f"exited with code {code}" if code else "ended without a word, as by SIGKILL")
    if record.returned:
        how += " after your code had finished" + "," * bool(frames)
    last = record.exited.last if record.exited else None
    if last and frames:
        message = f"{how}{wording.at(frames)}.{wording.quote(frames)}"
    else:
        message = f"{how}." + (f"\nIt was last seen{wording.at(frames)}:{wording.quote(frames)}" if frames else "")
    fix = FIXES.get(name if code else "SIGKILL", "See the end of the rank's log for why it left.")
    stack = (
        "".join(f'  File "{f.file}", line {f.line}, in {f.function}\n    {f.source}\n' for f in last.frames)
        if last
        else ""
    )
    return Finding(
        "killed",
        "error",
        wording.sentence(message),
        _AT_EXIT if record.returned and fix == _NATIVE else fix,
        ranks=tuple(sorted(ranks)),
        locations=wording.locations([frames]),
        traceback=stack,
    )


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
