"""Lines up the ranks' collectives by channel and number. One that all have entered, and agree on, is forgotten."""

from collections.abc import Mapping

from ddp_notebook._protocol import events
from ddp_notebook._protocol.channels import CallId, Channel
from ddp_notebook._protocol.events import Called
from ddp_notebook._protocol.terms import Terms

Calls = Mapping[int, Called]  # by rank
BY_FSDP = ("shards", "sharded gradients")
_MAX_OPEN = 20_000


class Agreed(events.Event, tag="Agreed", frozen=True):
    """Every member has entered a collective, and all have agreed so far. No rank sends this one."""

    calls: Calls


class Ledger:
    def __init__(self) -> None:
        self.open: dict[CallId, dict[int, Called]] = {}
        self.entered: dict[Channel, dict[int, int]] = {}  # by channel and rank, the last number
        self.clash: CallId | None = None  # the first at which ranks disagree; it stays open
        self.listens_to_anyone: set[int] = set()
        self._groups: dict[tuple[str | None, int], tuple[int, Called]] = {}

    def enter(self, rank: int, call: Called) -> tuple[Agreed, ...]:
        if call.channel.kind == "any":
            self.listens_to_anyone.add(rank)
            return ()
        call_id = call.channel, call.number
        self.entered.setdefault(call.channel, {})[rank] = call.number
        calls = self.open.setdefault(call_id, {})
        calls[rank] = call
        is_complete = len(calls) == len(call.channel.members)
        if self.clash is None and self.is_matchable(call.channel):
            first = next(iter(calls.values()))
            differ = (
                terms(call) != terms(first)
                or _transposed(call, first)
                or _apart(call, first)
                or for_other_modules(call, first)
            )
            if differ or (is_complete and miscounted(calls)):
                self.clash = call_id
            elif call.primitive == "new_group":
                self._compare_groups(rank, call, calls)
        if call_id == self.clash:
            return ()
        if is_complete:
            del self.open[call_id]
            return (Agreed(calls),) if self.clash is None else ()
        if len(self.open) > _MAX_OPEN:
            del self.open[next(old for old in self.open if old != self.clash)]
        return ()

    def _compare_groups(self, rank: int, call: Called, calls: dict[int, Called]) -> None:
        """torch numbers groups as they are made. Two of one number share their keys in the store, and hang or mix."""
        if len(call.channel.members) > 1:
            other_rank, other = self._groups.setdefault((call.channel.group, call.channel.generation), (rank, call))
            if other.channel != call.channel:
                calls.update(self.open.get((other.channel, other.number), {other_rank: other}))
                self.clash = call.channel, call.number
            elif len(self._groups) > _MAX_OPEN:
                del self._groups[next(iter(self._groups))]

    def is_matchable(self, channel: Channel) -> bool:
        """A receive from any source can take any send, so sends to that rank cannot be paired."""
        return not (channel.kind == "pair" and channel.ends[1] in self.listens_to_anyone)

    def absent(self, call_id: CallId) -> list[int]:
        """The members that have not entered `call_id`."""
        channel, number = call_id
        entered = self.entered.get(channel, {})
        return [rank for rank in channel.members if entered.get(rank, 0) < number]


def terms(call: Called) -> tuple[str, Terms]:
    return "message" if call.primitive in ("send", "recv") else call.primitive, call.terms


def miscounted(calls: Calls) -> tuple[int, int] | None:
    """In an all-to-all, a sender and a receiver that disagree on how much passes between them."""
    ranks = sorted(calls)
    if all(len(call.sends) == len(call.receives) == len(ranks) for call in calls.values()):
        for i, sender in enumerate(ranks):
            for j, receiver in enumerate(ranks):
                if calls[sender].sends[j] != calls[receiver].receives[i]:
                    return sender, receiver
    return None


def _transposed(one: Called, other: Called) -> bool:
    """Equal counts in different shapes go through, and mix up the elements. A flat buffer is fair."""
    return len(one.shape) == len(other.shape) > 1 and one.shape != other.shape


def for_other_modules(one: Called, other: Called) -> bool:
    """Modules of one size go through FSDP's collectives, and get each other's weights."""
    return one.origin == other.origin and one.origin in BY_FSDP and one.subject != other.subject


def _apart(one: Called, other: Called) -> bool:
    """One goes to gloo and the other to NCCL."""
    return bool(one.device and other.device) and one.device != other.device
