"""Lines up the ranks' collectives by channel and number. One that all have entered, and agree on, is forgotten."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ddp_notebook._findings import Location
from ddp_notebook._protocol import channels, events
from ddp_notebook._protocol.channels import Meeting
from ddp_notebook._protocol.events import Called

Calls = Mapping[int, Called]  # by rank
_MAX_OPEN = 20_000
_CROSSING_WINDOW = 32


@dataclass(frozen=True)
class Crossing:
    """Collectives in a row that each rank made all of, but in different orders."""

    meetings: tuple[Calls, ...]


class Ledger:
    def __init__(self, frames: Callable[[int, int], tuple[Location, ...]]) -> None:
        self._frames = frames
        self.open: dict[Meeting, dict[int, Called]] = {}
        self.entered: dict[str, dict[int, int]] = {}  # by channel and rank, the last number
        self.clash: Meeting | None = None  # the first at which ranks disagree; it stays open
        self.crossing: Crossing | None = None
        self.listens_to_anyone: set[int] = set()
        self._groups: dict[str, tuple[int, Called]] = {}
        self._unlike: dict[str, collections.deque[Calls]] = {}

    def enter(self, rank: int, call: Called) -> None:
        if call.channel.startswith("any "):
            self.listens_to_anyone.add(rank)
            return
        meeting = call.channel, call.number
        self.entered.setdefault(call.channel, {})[rank] = call.number
        calls = self.open.setdefault(meeting, {})
        calls[rank] = call
        is_complete = len(calls) == len(channels.members(call.channel))
        if self.clash is None and self.is_matchable(call.channel):
            first = next(iter(calls.values()))
            if terms(call) != terms(first) or _transposed(call, first) or (is_complete and miscounted(calls)):
                self.clash = meeting
            elif call.primitive == "new_group":
                self._compare_groups(rank, call, calls)
        if meeting == self.clash:
            return
        if is_complete:
            del self.open[meeting]
            if self.crossing is None and self.clash is None:
                self._look_for_crossing(calls)
        elif len(self.open) > _MAX_OPEN:
            del self.open[next(old for old in self.open if old != self.clash)]

    def _compare_groups(self, rank: int, call: Called, calls: dict[int, Called]) -> None:
        """torch numbers groups as they are made. Two of one number share their keys in the store, and hang or mix."""
        if len(channels.members(call.channel)) > 1:
            other_rank, other = self._groups.setdefault(call.channel.partition("@")[0], (rank, call))
            if other.channel != call.channel:
                calls.update(self.open.get((other.channel, other.number), {other_rank: other}))
                self.clash = call.channel, call.number
            elif len(self._groups) > _MAX_OPEN:
                del self._groups[next(iter(self._groups))]

    def is_matchable(self, channel: str) -> bool:
        """A receive from any source can take any send, so sends to that rank cannot be paired."""
        return not (channel.startswith("pair ") and ends(channel)[1] in self.listens_to_anyone)

    def absent(self, meeting: Meeting) -> list[int]:
        """The members that have not entered `meeting`."""
        channel, number = meeting
        entered = self.entered.get(channel, {})
        return [rank for rank in channels.members(channel) if entered.get(rank, 0) < number]

    def purpose(self, rank: int, call: Called) -> tuple[str, ...]:
        """What a call is for, by the text of the lines that led to it. Equal text on other lines is the same."""
        if call.origin == "gradients":
            return (call.subject,)
        if call.statements:
            return call.subject, str(call.statements)
        return call.subject, *(frame.source for frame in self._frames(rank, call.site))

    def _look_for_crossing(self, calls: Calls) -> None:
        some = next(iter(calls.values()))
        origins = {call.origin for call in calls.values()}
        if some.primitive not in events.CROSSABLE or origins not in ({"user"}, {"gradients"}):
            return
        if len({self.purpose(rank, call) for rank, call in calls.items()}) == 1:
            return
        window = self._unlike.setdefault(some.channel, collections.deque(maxlen=_CROSSING_WINDOW))
        window.append(calls)
        made: dict[int, collections.Counter[tuple[str, ...]]] = {rank: collections.Counter() for rank in calls}
        for length, earlier in enumerate(reversed(window), 1):
            for rank, call in earlier.items():
                made[rank][self.purpose(rank, call)] += 1
            first, *rest = made.values()
            if all(counts == first for counts in rest):
                crossed = tuple(window)[-length:]
                window.clear()
                if not self._is_by_design(crossed):
                    self.crossing = Crossing(crossed)
                return

    def _is_by_design(self, meetings: tuple[Calls, ...]) -> bool:
        """Ranks that take turns in the two arms of one `if` play roles. So do ranks that are the root in turn."""
        calls = list(meetings[0].values())
        settings = {call.terms for each in meetings for call in each.values()}
        if len(settings) > 1 and any("root" in each for each in settings):
            return True
        if len({call.subject for call in calls}) > 1:
            # With training between them, the names are tasks and not metrics.
            return any(len({each[rank].round for each in meetings} - {0}) > 1 for rank in meetings[0])
        visited = [{arm for each in meetings for arm in each[rank].branch} for rank in meetings[0]]
        return any(len({arm.rpartition(":")[0] for arm in arms}) < len(arms) for arms in visited)


def terms(call: Called) -> tuple[str, str]:
    return "message" if call.primitive in ("send", "recv") else call.primitive, call.terms


def ends(pair: str) -> tuple[int, int]:
    """The source and the destination of a point-to-point channel."""
    source, destination = pair.split()[1].partition("#")[0].split(">")
    return int(source), int(destination)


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
