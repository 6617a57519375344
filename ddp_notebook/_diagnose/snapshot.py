"""Turns what the ranks have said into the `Rank`s of a result."""

from ddp_notebook._diagnose.faults import stall, wording
from ddp_notebook._diagnose.state.desync import find_desync
from ddp_notebook._diagnose.state.history import History, RankHistory
from ddp_notebook._findings import name_ranks
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._results.trial import Collective, Rank, RankState, Stack

_BEATS_TO_SHOW_A_WAIT = 2


def ranks(history: History, *, final: bool) -> list[Rank]:
    """Without what only the caller knows: node, seconds, log and value."""
    found = find_desync(history, final=final)
    mismatched = {(call.channel, call.number) for call in found.calls.values()} if found else set()
    awaited = stall.awaited(history, _BEATS_TO_SHOW_A_WAIT)
    activities = {id(absent): _waiting_for(history, absent) for absent in {id(a): a for a in awaited.values()}.values()}
    return [
        _rank(rank, record, activities[id(awaited[rank])] if rank in awaited else "", mismatched)
        for rank, record in enumerate(history.ranks)
    ]


def notes(history: History) -> tuple[str, ...]:
    died = {
        f"A thread of rank {rank} died of {entry.failure.type}: {entry.failure.message[:200]}": None
        for rank, record in enumerate(history.ranks[:16])
        for entry in record.raised[:2]
        if entry.phase == "thread"
    }
    return (*history.notes, *died)


def _waiting_for(history: History, absent: list[int]) -> str:
    return f"waiting for {name_ranks(absent)}{wording.at(stall.position(history.ranks[absent[0]]))}" if absent else ""


def _rank(rank: int, record: RankHistory, activity: str, mismatched: set[CallId]) -> Rank:
    state = _state(record, bool(activity))
    frames = record.failure.frames[::-1] if record.failure else stall.position(record)
    if record.exited and record.exited.last and record.has_died:
        frames = record.exited.last.users[::-1]
    return Rank(
        rank,
        state,
        record.device,
        exit_code=record.exited.code if record.exited else None,
        memory=record.beat.memory,
        gpu_memory=record.beat.gpu_memory,
        location=frames[0] if frames and state != "finished" else None,
        activity=activity if state in ("waiting", "stopped") else "",
        stacks=_stacks(record, state),
        collectives=tuple(
            Collective(
                wording.group_name(call.channel),
                call.number,
                call.operation,
                call.tensors,
                next(iter(record.at(call.site)), None),
                (call.channel, call.number) in mismatched,
            )
            for call in record.recent
        ),
        steps=tuple(record.timings.points),
        profile=record.profile.table if record.profile else "",
        trace=record.profile.trace if record.profile else "",
        value_summary=record.returned.summary if record.returned else "",
        steps_taken=record.steps,
    )


def _stacks(record: RankHistory, state: RankState) -> tuple[Stack, ...]:
    threads = (*(record.threads or ()), *(record.workers or ()))
    if state == "finished":  # unless its own code was still running when it was asked
        threads = tuple(thread for thread in threads if thread.users)
    stacks = [Stack(thread.name, thread.frames) for thread in threads]
    if (last := _last_stack(record, state)) and last.frames:
        stacks = [last, *(stack for stack in stacks if stack.thread != last.thread)]
    return tuple(stack for stack in stacks if stack.frames)


def _last_stack(record: RankHistory, state: RankState) -> Stack | None:
    """Of a rank that ended before it could be asked, or has ended since."""
    if record.failure:
        return Stack("main", record.failure.frames, moment="raised")
    if record.has_died and record.exited and record.exited.last and record.exited.last.frames:
        return Stack(record.exited.last.name, record.exited.last.frames, moment="died")
    if record.has_died or (record.exited and state == "stopped" and not record.threads):
        frames = stall.position(record) or record.at(record.recent[-1].site if record.recent else 0)
        return Stack("main", frames[::-1], moment="last seen")
    return None


def _state(record: RankHistory, is_waiting: bool) -> RankState:
    if record.debugging:
        return "debugging"
    if record.failure:
        return "failed"
    if record.has_died:
        return "killed"
    if record.waits_on_the_limit:
        return "finished"
    if record.interrupted:
        return "stopped"
    if record.returned or record.exited:
        return "finished"
    return "waiting" if is_waiting else "running" if record.device else "starting"
