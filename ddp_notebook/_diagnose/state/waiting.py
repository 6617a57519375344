"""Who waits for whom, and which of those waits can never end."""

from ddp_notebook._diagnose.state.history import History
from ddp_notebook._protocol.channels import Meeting
from ddp_notebook._protocol.events import Called

# A collective can look stuck for an instant while data is on its way, but not for this many beats.
STEADY_BEATS = 3


def blocked(history: History, beats: int = STEADY_BEATS) -> dict[int, Meeting]:
    """The ranks whose main thread has been held at one collective for `beats` beats."""
    return {
        rank: record.beat.blocked
        for rank, record in enumerate(history.ranks)
        if record.beat.blocked
        and not record.is_cut_short
        and record.steady_beats >= beats
        and (record.interrupted or (record.exited is None and record.failure is None))
    }


def absentees(history: History, waits: dict[int, Meeting]) -> dict[Meeting, list[int]]:
    """For each collective that is waited at, the ranks that have yet to enter it."""
    ledger = history.ledger
    return {
        meeting: ledger.absent(meeting)
        for meeting in set(waits.values())
        if ledger.is_matchable(meeting[0]) and meeting[0].kind != "any"
    }


def stuck(history: History, *, trust_threads: bool) -> dict[int, Meeting]:
    """The blocked ranks that need a rank which has left, or which is itself stuck.

    With `trust_threads`, a rank is not counted while another of its threads might still make the call.
    """
    waits = blocked(history)
    absent = absentees(history, waits)
    left = {rank for rank, record in enumerate(history.ranks) if record.has_left}
    while True:
        hopeless = left | {rank for rank in waits if not (trust_threads and history.ranks[rank].beat.threaded)}
        doomed = {meeting for meeting, ranks in absent.items() if not hopeless.isdisjoint(ranks)}
        kept = {
            rank: meeting
            for rank, meeting in waits.items()
            if meeting in doomed or _has_no_sender(history, rank, meeting, hopeless)
        }
        if len(kept) == len(waits):
            return kept
        waits = kept


def call_at(history: History, rank: int, meeting: Meeting) -> Called | None:
    recent = (call for call in history.ranks[rank].recent if (call.channel, call.number) == meeting)
    return history.ledger.open.get(meeting, {}).get(rank) or next(recent, None)


def _has_no_sender(history: History, rank: int, meeting: Meeting, hopeless: set[int]) -> bool:
    return meeting[0].kind == "any" and hopeless | {rank} >= set(meeting[0].members)
