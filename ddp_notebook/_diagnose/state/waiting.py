"""Who waits for whom, and which of those waits can never end."""

import itertools
import signal

from ddp_notebook._diagnose.state.history import History, RankHistory
from ddp_notebook._diagnose.state.streams import Streams
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Called

# A collective can look stuck for an instant while data is on its way, but not for this many beats.
STEADY_BEATS = 3


def blocked(history: History, beats: int = STEADY_BEATS) -> dict[int, CallId]:
    """The ranks whose main thread has been held at one collective for `beats` beats, or whose GPU has."""
    steady = {
        rank: record
        for rank, record in enumerate(history.ranks)
        if not record.is_cut_short
        and record.steady_beats >= beats
        and (record.interrupted or (record.exited is None and record.failure is None) or may_have_timed_out(record))
    }
    waits = {rank: record.beat.blocked for rank, record in steady.items() if record.beat.blocked}
    if held := [rank for rank, record in steady.items() if record.queue and record.beat.held >= beats]:
        streams = Streams(history)
        waits |= {rank: gate for rank in held if (gate := streams.gate(rank))}
    return waits


def may_have_timed_out(record: RankHistory) -> bool:
    """NCCL's watchdog aborts the rank that waited."""
    return bool(record.queue and record.exited and record.exited.code == -signal.SIGABRT)


def absentees(history: History, waits: dict[int, CallId]) -> dict[CallId, list[int]]:
    """For each collective that is waited at, the ranks that have yet to begin it."""
    call_ids = [m for m in set(waits.values()) if history.ledger.is_matchable(m[0]) and m[0].kind != "any"]
    if not call_ids:
        return {}
    streams = Streams(history)
    return {call_id: streams.absent(call_id) for call_id in call_ids}


def stuck(history: History, *, trust_threads: bool) -> dict[int, CallId]:
    """The blocked ranks that need a rank which has left, or which is itself stuck.

    With `trust_threads`, a rank is not counted while another of its threads might still make the call.
    """
    waits, records = blocked(history), history.ranks
    absent = absentees(history, waits)
    left = {rank for rank, record in enumerate(records) if record.has_left}
    deserted = {call_id for call_id, ranks in absent.items() if any(records[rank].quit(call_id[0]) for rank in ranks)}
    queued = {
        call_id for rank, call_id in waits.items() if (call := call_at(history, rank, call_id)) and call.is_queued
    }
    while True:
        halted = left | {rank for rank in waits if not (trust_threads and records[rank].beat.threaded)}
        # A rank of which only the GPU is known to wait may yet join in on the CPU.
        hopeless = {rank for rank in halted if rank in left or records[rank].beat.blocked}
        doomed = {m for m, ranks in absent.items() if not (halted if m in queued else hopeless).isdisjoint(ranks)}
        kept = {
            rank: call_id
            for rank, call_id in waits.items()
            if call_id in doomed or call_id in deserted or _has_no_sender(history, rank, call_id, hopeless)
        }
        if len(kept) == len(waits):
            return kept
        waits = kept


def call_at(history: History, rank: int, call_id: CallId) -> Called | None:
    known = itertools.chain(history.ranks[rank].recent, history.ranks[rank].queue)
    recent = (call for call in known if isinstance(call, Called) and (call.channel, call.number) == call_id)
    return history.ledger.open.get(call_id, {}).get(rank) or next(recent, None)


def _has_no_sender(history: History, rank: int, call_id: CallId, hopeless: set[int]) -> bool:
    return call_id[0].kind == "any" and hopeless | {rank} >= set(call_id[0].members)
