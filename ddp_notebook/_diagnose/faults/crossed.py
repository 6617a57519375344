"""`crossed-collectives`: operations that fit each other by shape, reached in a different order."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding, Location

_SHOWN = 2
_FOR_CALLS = (
    "Make the calls in one order on every rank. The order of a set, or of a dict that was filled as data came, can "
    "differ between processes:\n    for name in sorted(metrics):\n        dist.all_reduce(metrics[name])\n"
    "With Lightning, call self.log in the same order on every rank."
)
_FOR_MODELS = (
    "Run the models' backward passes in one order on every rank, or give each model a group of its own:\n"
    "    DistributedDataParallel(model, process_group=dist.new_group())"
)


def mixed_gradients(history: History) -> bool:
    crossing = history.ledger.crossing
    return crossing is not None and any(call.origin == "gradients" for call in crossing.meetings[0].values())


def find(history: History) -> list[Finding]:
    crossing = history.ledger.crossing
    if crossing is None:
        return []
    tables = []
    stacks: list[tuple[Location, ...]] = []
    for calls in crossing.meetings[:_SHOWN]:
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
    first = crossing.meetings[0]
    operation = next(iter(first.values())).operation
    return [
        Finding(
            "crossed-collectives",
            "error",
            f"The ranks made the same {operation} calls in a different order, so unrelated values were combined.\n"
            "Collectives are paired by their order alone, and these had equal shapes, so nothing failed.\n\n"
            + "\n".join(tables),
            _FOR_MODELS if mixed_gradients(history) else _FOR_CALLS,
            ranks=tuple(wording.odd_ranks({rank: history.ledger.purpose(rank, call) for rank, call in first.items()})),
            locations=wording.locations(stacks),
        )
    ]


def _from_where_they_differ(stacks: dict[int, tuple[Location, ...]]) -> dict[int, tuple[Location, ...]]:
    """Leaves out a shared helper, whose line would read the same on every side."""
    for depth in range(min(map(len, stacks.values()))):
        if len({stack[depth].source for stack in stacks.values()}) > 1:
            return {rank: stack[depth:] for rank, stack in stacks.items()}
    return stacks
