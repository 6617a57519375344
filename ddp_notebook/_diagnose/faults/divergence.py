"""`replica-divergence`: weights that should be equal on every rank, and are not."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._diagnose.state.replicas import Drift
from ddp_notebook._findings import Finding, name_ranks


def find(history: History) -> list[Finding]:
    return [_finding(history, drift) for drift in history.replicas.drifts.values()]


def _finding(history: History, drift: Drift) -> Finding:
    odd = wording.odd_ranks({rank: weights.digests for rank, weights in drift.weights.items()})
    culprit = next((rank for rank in odd if drift.weights[rank].unreduced), odd[0])
    record, weights = history.ranks[culprit], drift.weights[culprit]
    cause, fix = _cause(drift, wording.at(record.at(weights.backward_site)))
    when = f"after step {weights.step}" if weights.moment == "step" else f"at the start of step {weights.step}"
    who = "between the ranks" if len(odd) == len(drift.weights) else f"on {name_ranks(odd)}"
    verb = "differs" if len(drift.names) == 1 else "differ"
    return Finding(
        "replica-divergence",
        "warning" if drift.tracked.stream.startswith("loose") else "error",
        f"The replicas drifted apart: {wording.listing(drift.names)} {verb} {who} {when}"
        f"{wording.at(record.at(weights.site))}.\n{cause}",
        fix,
        ranks=tuple(odd),
        locations=wording.locations([record.at(weights.site), record.at(weights.backward_site)]),
    )


def _cause(drift: Drift, backward: str) -> tuple[str, str]:
    every = drift.weights.values()
    if set(drift.names) <= set(drift.tracked.outside):
        return (
            "DDP does not hold these parameters, so it neither broadcasts them nor averages their gradients. They "
            "were added, replaced or unfrozen after the model was wrapped, or live outside it.",
            "Make them trainable parts of the module before DistributedDataParallel(module), or wrap their module in "
            "a DDP of its own. If each rank is meant to have its own, nothing is wrong.",
        )
    if drift.has_different_settings:
        settings = {rank: dict(weights.settings) for rank, weights in drift.weights.items()}
        names = [n for n in dict(drift.some.settings) if len({own.get(n) for own in settings.values()}) > 1]
        rows = {rank: tuple(f"{name} = {own.get(name)}" for name in names) for rank, own in settings.items()}
        return (
            f"The optimizer's {' and '.join(names) or 'kind'} is not the same on every rank:\n\n{wording.table(rows)}",
            "Give the optimizer and its scheduler the same numbers on every rank. Reduce a metric before a "
            "scheduler sees it:\n    dist.all_reduce(loss)\n    scheduler.step(loss / world_size)",
        )
    unreduced = {weights.unreduced for weights in every}
    if "no_sync" in unreduced:
        return (
            f"The gradients were not reduced: the last backward pass before the step{backward} ran under no_sync().",
            "Run the forward and backward passes of the last micro-batch before each step outside no_sync().",
        )
    if "bypassed" in unreduced:
        return (
            f"The gradients were not reduced: the backward pass{backward} followed no forward pass of the DDP wrapper.",
            "Train through the wrapper: call model(batch), not model.module(batch) or the module's other methods.",
        )
    if drift.some.moment == "forward":
        return (
            "The weights were changed outside the optimizer, or a step was taken on some ranks only.",
            "Load, clamp, reset and step on every rank alike. After a change on one rank, pass it on:\n"
            "    for parameter in model.parameters():\n        dist.broadcast(parameter.data, src=0)",
        )
    return (
        "The gradients were averaged and the settings agree, so the gradients, the weights or the optimizer's state "
        "were changed outside the optimizer, differently on each rank.",
        "Between backward and step, do the same on every rank: clipping, scaling and noise included. Load an "
        "optimizer's checkpoint on every rank.",
    )
