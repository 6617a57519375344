"""Where the ranks went separate ways, once that is proven."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ddp_notebook._diagnose.state import waiting
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import RETURN, Called


@dataclass(frozen=True)
class Desync:
    how: Literal["clash", "left", "ring"]
    call_id: CallId
    calls: Mapping[int, Called]
    left: tuple[int, ...] = ()

    @property
    def involved(self) -> frozenset[int]:
        return frozenset(self.calls)

    @property
    def is_certain(self) -> bool:
        """Whether it came before, and so explains, any failure of the ranks in it."""
        return self.how == "clash"


def find_desync(history: History, *, final: bool) -> Desync | None:
    """Where the ranks went separate ways, if that is proven. With `final`, no more will be heard from them."""
    if history.is_ended_by_cut:
        return None
    book = history.ledger
    if book.clash:
        return Desync("clash", book.clash, book.open[book.clash])
    stuck = waiting.stuck(history, trust_threads=not final)
    if deserted := _deserted(history, set(stuck.values())):
        return deserted
    calls = {rank: call for rank, call_id in stuck.items() if (call := waiting.call_at(history, rank, call_id))}
    if returned := tuple(rank for rank, call in calls.items() if call.primitive == RETURN):
        waiters = {rank: call for rank, call in calls.items() if rank not in returned}
        return Desync("left", stuck[min(waiters)], waiters, returned) if waiters else None
    return Desync("ring", stuck[min(calls)], calls) if calls else None


def _deserted(history: History, waited_at: set[CallId]) -> Desync | None:
    """The first collective that a rank entered and a peer left without."""
    records = history.ranks
    cut_off = {rank for rank, record in enumerate(records) if record.failure and record.failure.disconnected}
    if not cut_off and not any(record.has_left or record.destroyed or record.has_reached_limit for record in records):
        return None
    for call_id, calls in history.ledger.open.items():
        is_felt = call_id in waited_at or any(records[rank].recent[-1] is calls[rank] for rank in cut_off & set(calls))
        # A message or a group that nobody waits for does no harm.
        if not history.ledger.is_matchable(call_id[0]) or (call_id[0].kind in ("pair", "new_group") and not is_felt):
            continue
        if not is_felt and all(_may_give_up(history, rank, call) for rank, call in calls.items()):
            continue
        absent = history.ledger.absent(call_id)
        left = [rank for rank in absent if records[rank].has_left or records[rank].quit(call_id[0])]
        if all(map(history.has_outstayed, calls)):
            left += [
                rank for rank in absent if records[rank].has_reached_limit and not records[rank].waits_on_the_limit
            ]
        if left:
            return Desync("left", call_id, calls, tuple(sorted(set(left))))
    return None


def _may_give_up(history: History, rank: int, call: Called) -> bool:
    return call.is_bounded or (call.channel, call.number) in history.ranks[rank].gave_up
