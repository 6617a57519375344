"""`crossed-collectives`: operations that fit each other by shape, reached in a different order."""

import collections

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._diagnose.state.ledger import Agreed, Calls
from ddp_notebook._findings import Finding, Location
from ddp_notebook._protocol.channels import Channel
from ddp_notebook._protocol.events import CROSSABLE, Called

_SHOWN, _WINDOW = 2, 32
_FOR_CALLS = (
    "Make the calls in one order on every rank. The order of a set, or of a dict that was filled as data came, can "
    "differ between processes:\n    for name in sorted(metrics):\n        dist.all_reduce(metrics[name])\n"
    "With Lightning, call self.log in the same order on every rank."
)
_FOR_MODELS = (
    "Run the models' backward passes in one order on every rank, or give each model a group of its own:\n"
    "    DistributedDataParallel(model, process_group=dist.new_group())"
)


class CrossedCollectives(Fault):
    hears = (Agreed,)

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._unlike: dict[Channel, collections.deque[Calls]] = {}
        self._crossed: tuple[Calls, ...] = ()  # collectives in a row that each rank made all of, in different orders

    @property
    def has_mixed_gradients(self) -> bool:
        return any(call.origin == "gradients" for calls in self._crossed[:1] for call in calls.values())

    def hear(self, rank: int, event: Agreed) -> None:
        if not self._crossed:
            self._look_for_crossing(event.calls)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history = self.history
        if not self._crossed:
            return []
        tables = []
        stacks: list[tuple[Location, ...]] = []
        for calls in self._crossed[:_SHOWN]:
            frames = _from_where_they_differ({rank: history.ranks[rank].at(call.site) for rank, call in calls.items()})
            rows = {
                rank: (
                    f"{call.operation} {call.tensors}",
                    repr(call.subject) * bool(call.subject),
                    *wording.line_cells(frames[rank]),
                )
                for rank, call in calls.items()
            }
            tables.append(f"Collective {next(iter(calls.values())).number}:\n{wording.table(rows)}")
            stacks += frames.values()
        first = self._crossed[0]
        operation = next(iter(first.values())).operation
        return [
            Finding(
                "crossed-collectives",
                "error",
                f"The ranks made the same {operation} calls in a different order, so unrelated values were combined.\n"
                "Collectives are paired by their order alone, and these had equal shapes, so nothing failed.\n\n"
                + "\n".join(tables),
                _FOR_MODELS if self.has_mixed_gradients else _FOR_CALLS,
                ranks=tuple(wording.odd_ranks({rank: self._purpose(rank, call) for rank, call in first.items()})),
                locations=wording.locations(stacks),
            )
        ]

    def _purpose(self, rank: int, call: Called) -> tuple[str, ...]:
        """What a call is for, by the text of the lines that led to it. Equal text on other lines is the same."""
        if call.origin == "gradients":
            return (call.subject,)
        if call.statements:
            return call.subject, str(call.statements)
        return call.subject, *(frame.source for frame in self.history.ranks[rank].at(call.site))

    def _look_for_crossing(self, calls: Calls) -> None:
        some = next(iter(calls.values()))
        if some.primitive not in CROSSABLE or some.origin not in ("user", "gradients"):
            return
        if any(call.origin != some.origin for call in calls.values()):
            return
        if len({self._purpose(rank, call) for rank, call in calls.items()}) == 1:
            return
        window = self._unlike.setdefault(some.channel, collections.deque(maxlen=_WINDOW))
        window.append(calls)
        made: dict[int, collections.Counter[tuple[str, ...]]] = {rank: collections.Counter() for rank in calls}
        for length, earlier in enumerate(reversed(window), 1):
            for rank, call in earlier.items():
                made[rank][self._purpose(rank, call)] += 1
            first, *rest = made.values()
            if all(counts == first for counts in rest):
                crossed = tuple(window)[-length:]
                window.clear()
                if not self._is_by_design(crossed):
                    self._crossed = crossed
                return

    def _is_by_design(self, call_ids: tuple[Calls, ...]) -> bool:
        """Ranks that take turns in the two arms of one `if` play roles. So do ranks that are the root in turn."""
        calls = list(call_ids[0].values())
        settings = {call.terms for each in call_ids for call in each.values()}
        if len(settings) > 1 and any(each.root is not None for each in settings):
            return True
        if len({call.subject for call in calls}) > 1:
            # With training between them, the names are tasks and not metrics.
            return any(len({each[rank].round for each in call_ids} - {0}) > 1 for rank in call_ids[0])
        visited = [{arm for each in call_ids for arm in each[rank].branch} for rank in call_ids[0]]
        return any(len({arm.rpartition(":")[0] for arm in arms}) < len(arms) for arms in visited)


def _from_where_they_differ(stacks: dict[int, tuple[Location, ...]]) -> dict[int, tuple[Location, ...]]:
    """Leaves out a shared helper, whose line would read the same on every side."""
    for depth in range(min(map(len, stacks.values()))):
        if len({stack[depth].source for stack in stacks.values()}) > 1:
            return {rank: stack[depth:] for rank, stack in stacks.items()}
    return stacks
