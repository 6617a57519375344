"""`stall`: when a trial is cut short, the rank that the others were waiting for, and what it was doing."""

import re

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry, Replay, Role
from ddp_notebook._diagnose.state import waiting
from ddp_notebook._diagnose.state.history import History, RankHistory
from ddp_notebook._findings import Finding, Location, name_ranks
from ddp_notebook._protocol.events import Thread
from ddp_notebook._results.trial import Outcome

_READS_INPUT = re.compile(r"\b(input|getpass)\(|stdin\.read")
_IN_A_COLLECTIVE = re.compile(r"distributed_c10d\.py|distributed/utils\.py|parallel/distributed\.py|autograd/graph\.py")
_SLOW = "If it is only slow, raise the timeout. Otherwise see why that line does not end."


class Stall(Fault):
    role = Role.LAST_RESORT
    replays = {"stall": Replay(r"Timeout \(|EOFError", shows_its_line=True)}

    def find(self, inquiry: Inquiry) -> list[Finding]:
        is_cut_short = inquiry.outcome in ("timed-out", "stopped") or aborted(self.history)
        return _find(self.history, inquiry.outcome) if is_cut_short and not self.history.is_stopped_in_pdb else []


def aborted(history: History) -> list[int]:
    """The ranks that NCCL's watchdog ended for waiting too long."""
    suspects = [rank for rank, record in enumerate(history.ranks) if waiting.may_have_timed_out(record)]
    waits = awaited(history) if suspects else {}
    return [rank for rank in suspects if rank in waits]


def awaited(history: History, beats: int = waiting.STEADY_BEATS) -> dict[int, list[int]]:
    """For each waiting rank, the ranks that have yet to join it."""
    waits = waiting.blocked(history, beats)
    absent = waiting.absentees(history, waits)
    found = {rank: absent[call_id] for rank, call_id in waits.items() if absent.get(call_id)}
    held = {rank for rank, record in enumerate(history.ranks) if rank not in found and _is_held(record, beats)}
    # A send or a broadcast may complete without its peers, so being held after one proves nothing, but it is likely.
    for call_id, calls in history.ledger.open.items() if held else ():
        ahead = [rank for rank, call in calls.items() if rank in held and call.is_queued]
        found |= dict.fromkeys(ahead, history.ledger.absent(call_id))
    for rank in held:
        record = history.ranks[rank]
        if record.destroyed and (last := record.destroyed[-1]).site == record.beat.site:
            peers = [peer for peer in last.channel.members if not history.ranks[peer].quit(last.channel)]
            found |= {rank: peers} if peers else {}
    return found


def _is_held(record: RankHistory, beats: int) -> bool:
    return min(record.beat.held, record.steady_beats) >= beats and record.returned is None


def _find(history: History, outcome: Outcome) -> list[Finding]:
    running = [rank for rank, record in enumerate(history.ranks) if record.interrupted or record.exited is None]
    running = [rank for rank in running if not history.ranks[rank].has_reached_limit]
    waits = awaited(history)
    waiters = set(waits) or {rank for rank in running if _looks_blocked(history.ranks[rank])}
    needed = {rank for ranks in {id(each): each for each in waits.values()}.values() for rank in ranks}
    culprits = [rank for rank in running if rank not in waiters and (rank in needed or not waits)]
    if not culprits or not waiters or (not waits and outcome == "stopped"):
        waiters, culprits = set(), running
    waited = max((history.ranks[rank].steady_beats for rank in waiters), default=0)
    causes = {
        rank: why_stuck(history.ranks[rank]) for rank in culprits if not is_advancing(history.ranks[rank], waited)
    }
    if not waiters and any(fix != _SLOW for _, fix, _ in causes.values()):
        causes = {rank: cause for rank, cause in causes.items() if cause[1] != _SLOW}
    elif not waiters and outcome == "stopped":
        return []  # the user stopped a program that was getting on with its work
    if not causes:
        return []
    culprits = list(causes)
    why, fix, frames = causes[culprits[0]]
    if waiters:
        headline = f"{wording.subject(sorted(waiters), 'waits', 'wait')} for {name_ranks(culprits)}, which "
        headline += ("is" if len(culprits) == 1 else "are") + (wording.at(frames) or " busy")
    else:
        headline = f"{wording.subject(culprits, 'was', 'were')} still running{wording.at(frames)}"
    opening = "At the time limit" if outcome == "timed-out" else "When the trial was stopped"
    if victims := aborted(history):
        opening = f"When NCCL's watchdog aborted {name_ranks(victims)}"
    rows = {
        rank: (_doing(history, rank, waiters), *wording.line_cells(position(history.ranks[rank])))
        for rank in (*running, *victims)
    }
    dead_thread = next((e.failure for e in history.ranks[culprits[0]].raised if e.phase == "thread"), None)
    return [
        Finding(
            "stall",
            "error",
            f"{opening}, {headline}.{why}\n\n{wording.table(rows)}",
            fix,
            ranks=tuple(culprits),
            locations=wording.locations(cause[2] for cause in causes.values()),
            traceback=dead_thread.traceback if dead_thread else "",
        )
    ]


def is_advancing(record: RankHistory, waited: int = 0) -> bool:
    """A rank that holds the GIL sends no beats, so its pace stands still. Its peers have `waited` for more."""
    return record.pace.is_advancing and not record.is_silent and record.steady_beats >= waited // 2


def position(record: RankHistory) -> tuple[Location, ...]:
    """The user's frames in the main thread, innermost first."""
    main = _main(record)
    return main.users[::-1] if main and not record.has_moved_on else record.at(record.beat.site)


def _main(record: RankHistory) -> Thread | None:
    return next((thread for thread in record.threads or () if thread.name == "main"), None)


def _looks_blocked(record: RankHistory) -> bool:
    """With no probes, the stack is all there is to go by."""
    main = _main(record)
    return bool(not record.calls and main and main.frames and _IN_A_COLLECTIVE.search(main.frames[-1].file))


def _doing(history: History, rank: int, waiters: set[int]) -> str:
    recent = history.ranks[rank].recent
    return "elsewhere" if rank not in waiters else f"waits in {recent[-1].operation}" if recent else "waits"


def why_stuck(record: RankHistory) -> tuple[str, str, tuple[Location, ...]]:
    """Why the rank makes no progress, the fix, and the lines to look at."""
    frames, main = position(record), _main(record)
    stack = main.frames if main else ()
    dead = next((entry.failure for entry in record.raised if entry.phase == "thread"), None)
    if dead:
        return (
            f"\nOne of its threads had died{wording.at(dead.frames[::-1])}, of {dead.type}: {dead.message}",
            "Mend that exception. To see the next one at once, catch it in the thread and hand it to the main one.",
            (*frames[:1], *dead.frames[::-1], *frames[1:]),
        )
    if any(_READS_INPUT.search(frame.source) for frame in (*stack[-1:], *frames[:1])):
        return (
            "\nIt is waiting for input, and nobody can type into a rank.",
            "Pass the answer as an argument or an environment variable, or log in before the trial.",
            frames,
        )
    if any(frame.file.endswith("data/dataloader.py") for frame in stack):
        for worker in record.workers or ():
            inner = _inside_worker(worker)
            if inner:
                return (
                    f"\nIt is waiting for a DataLoader worker, which is at {inner[0]}:{wording.quote(inner)}",
                    "See why that sample does not load. With num_workers=0, breakpoint() works there.",
                    (*inner, *frames),
                )
    return "", _SLOW, frames


def _inside_worker(worker: Thread) -> tuple[Location, ...]:
    """A forked worker's stack begins with its parent's. These are the frames of its own, if it is fetching."""
    start = next((at for at, frame in enumerate(worker.frames) if frame.file.endswith("_utils/fetch.py")), None)
    own = worker.frames[start:] if start is not None else ()
    return tuple(frame for frame in own if frame in worker.users)[::-1] or own[-1:]
