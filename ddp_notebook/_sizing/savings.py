"""The peak that each usual change would leave, from the same trace with tensors smaller or shorter-lived."""

import collections
import itertools
import math
from collections.abc import Callable, Mapping

from ddp_notebook._results.usage import Change
from ddp_notebook._sizing.memory import MemoryProfile
from ddp_notebook._sizing.roles import Roles
from ddp_notebook._sizing.trace import Allocation, LayerCall

_LAYERS_AT_ONCE = 2  # that FSDP has gathered


def peaks_after(profile: MemoryProfile, world_size: int, roles: Roles) -> dict[str, int]:
    everything, steady, layers = profile.allocations, profile.trace.steps[profile.steady - 1], roles.layers()

    def peak(share: Callable[[Allocation], float], end: Callable[[Allocation], float] = lambda each: each.died) -> int:
        sized = [(each, size) for each in everything if (size := each.size * share(each))]
        changes = [*((each.born, size) for each, size in sized), *((end(each), -size) for each, size in sized)]
        return math.ceil(max(itertools.accumulate(change for _, change in sorted(changes)), default=0))

    def is_state(each: Allocation) -> bool:
        is_optimizers = each.moment == "step" or each.is_bucket
        return each.part in ("parameters", "gradients", "optimizer") or each.is_from_weights or is_optimizers

    kept: collections.Counter[LayerCall] = collections.Counter()
    for each in filter(_is_recomputable, everything):
        assert each.layer
        kept[each.layer] += each.size
    halved_data: Change = "length" if roles.largest_batch == 1 else "batch"
    found: dict[Change, int] = {
        halved_data: peak(lambda each: 0.5 if each.part == "activations" else 1),
    }
    if any(each.is_bucket for each in everything):  # they stay, and a gradient lives only until it is copied there
        largest = max((each.size for each in everything if each.part == "gradients"), default=0)
        found["bucket view"] = peak(lambda each: each.part != "gradients") + largest
    if roles.could_fuse:
        found["fused"] = peak(lambda each: each.moment != "step" or each.part == "optimizer")
    if kept:
        early = peak(
            lambda each: 1, lambda each: each.layer.ended if each.layer and _is_recomputable(each) else each.died
        )
        found["checkpointing"] = early + max(kept.values())
    scattered = [
        each for each in steady.collectives if each.operation == "reduce_scatter" and not each.is_of_activations
    ]
    if scattered:
        is_lasting = _lasts(profile)
        found["more GPUs"] = peak(lambda each: 0.5 if is_state(each) and is_lasting(each) else 1)
        if len(scattered) <= steady.passes and (count := max(layers.values(), default=0)) > _LAYERS_AT_ONCE:
            own = (each for each in everything if each.is_wrappers or (is_state(each) and each.moment != "setup"))
            passing = {each for each in own if not is_lasting(each)}
            found["units"] = peak(lambda each: _LAYERS_AT_ONCE / count if each in passing else 1)
    elif world_size > 1 and steady.collectives:
        shards = peak(lambda each: 0 if each.is_bucket else 1 / world_size if is_state(each) else 1)
        found["sharding"] = shards + _gathered(profile, layers)
    if steady.operations["float16"] < steady.operations.total() / 2:
        halved = peak(lambda each: 0.5 if each.part == "activations" and each.is_float32 else 1)
        found["autocast"] = halved + profile.parts()["parameters"] // 2  # it keeps the weights' casts
    if any(each.part == "parameters" and each.is_float32 and each.is_hollow for each in profile.alive_at_peak()):
        is_wide = "autocast" in found
        found["bfloat16"] = peak(lambda each: 0.5 if each.is_float32 and (is_wide or is_state(each)) else 1)
    worst = profile.peak.allocation
    collectives = profile.trace.steps[worst.step - 1].collectives
    if worst.moment == "setup":
        found["meta"] = max((each.total for each in profile.levels if each.allocation.moment != "setup"), default=0)
    elif any(each.operation == "all_gather" and each.moment == "between" for each in collectives):
        found["gather"] = peak(lambda each: each.moment != "between" or not each.is_from_weights)
    return {str(change): size for change, size in found.items() if size}


def _is_recomputable(each: Allocation) -> bool:
    return each.layer is not None and each.part == "activations" and each.died > each.layer.ended > 0


def _lasts(profile: MemoryProfile) -> Callable[[Allocation], bool]:
    """Shards are there when the optimizer steps, unlike what is gathered for one layer."""
    ends = [tally.stepped for tally in profile.trace.steps if tally.stepped]
    return lambda each: each.moment == "step" or any(each.born < end < each.died for end in ends)


def _gathered(profile: MemoryProfile, layers: Mapping[str, int]) -> int:
    """What FSDP would hold whole: the weights outside the layers, two layers, and the gradients of the larger."""
    units: collections.Counter[str] = collections.Counter()
    for each in profile.alive_at_peak():
        if each.part == "parameters":
            units[next((name for name in layers if f"{each.module}.".startswith(f"{name}.")), "")] += each.size
    layer = max((units[name] // count for name, count in layers.items()), default=0)
    return units[""] + 2 * layer + max(units[""], layer)
