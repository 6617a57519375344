"""What a step gives to collectives, and the waste that shows in it."""

import collections
from collections.abc import Iterator

from ddp_notebook._results.usage import Exchange, Waste
from ddp_notebook._sizing.trace import Collected, StepTally, located

_SMALL = 2**18  # bytes, below which a collective's time is nearly all latency
_MANY_SMALL = 100  # in a step
_MANY_WAITS = 4  # at one line, for each backward pass


def exchanges(step: StepTally, ranks_per_node: int) -> tuple[Exchange, ...]:
    alike: dict[tuple[str, tuple[int, ...]], list[int]] = collections.defaultdict(list)
    for each in step.collectives:
        alike[each.operation, each.members].append(each.given)
    found = []
    for (operation, members), sizes in alike.items():
        nodes, given = len({rank // ranks_per_node for rank in members}), sum(sizes)
        found.append(
            Exchange(operation, len(members), nodes, len(sizes), given, _carried(operation, given, len(members)))
        )
    return tuple(sorted(found, key=lambda exchange: -exchange.given))


def waste(step: StepTally) -> Iterator[Waste]:
    for operation in ("all_reduce", "reduce_scatter"):
        reductions = [each for each in step.collectives if each.operation == operation and _is_of_gradients(each)]
        updates = collections.Counter(map(step.trained.get, {each.backward_pass for each in reductions}))
        if (passes := max(updates.values(), default=0)) > 1:
            kind = "reductions" if operation == "all_reduce" else "shard reductions"
            yield Waste(kind, passes, located(reductions[0].place))  # type: ignore[arg-type]
            break
    for place, waits in step.waits.most_common(1):
        if waits >= _MANY_WAITS * max(step.passes, 1):
            yield Waste("waits", waits, located(place))
    small = collections.Counter(each.place for each in step.collectives if each.given < _SMALL)
    if small.total() >= _MANY_SMALL:
        yield Waste("small collectives", small.total(), located(small.most_common(1)[0][0]))


def _is_of_gradients(collective: Collected) -> bool:
    """DeepSpeed reduces in each pass only where it shards them, and then refuses `no_sync`."""
    return collective.moment == "backward" and not (collective.is_of_activations or collective.is_deepspeeds)


def _carried(operation: str, given: int, ranks: int) -> int:
    """As nccl-tests work out their bus bandwidth."""
    others = (ranks - 1) / ranks
    shares = {"all_reduce": 2 * others, "all_gather": ranks - 1, "reduce_scatter": others, "all_to_all": others}
    return round(given * shares.get(operation, 1))
