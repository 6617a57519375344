"""Says why the ranks part from one process, where the numbers show it."""

from collections.abc import Mapping, Sequence, Set
from statistics import fmean
from typing import NamedTuple

from ddp_notebook._compare import divergence
from ddp_notebook._compare.divergence import Divergence
from ddp_notebook._findings import Finding

_MOST_NAMED = 6
_APART = 0.2  # no rounding makes a number fit both 1 and 1/2 this well
WHAT = {
    "loss": "loss differs",
    "gradient": "gradients differ",
    "lr": "learning rate differs",
    "weights": "weights differ",
}


class Cause(NamedTuple):
    name: str  # in a few words
    why: str
    fix: str
    is_expected: bool = False


# Any way of splitting a batch has these, so they are no fault of the model's.
EXPECTED = {
    name: Cause(name, why, fix, is_expected=True)
    for name, why, fix in (
        (
            "BatchNorm",
            "BatchNorm normalises each share by its own statistics.",
            "For the whole batch's statistics, use nn.SyncBatchNorm.convert_sync_batchnorm(model), or GroupNorm.",
        ),
        ("dropout", "Dropout draws other masks for each share.", "Dropout needs no change."),
        (
            "random numbers",
            "The model draws random numbers, and other ones for each share, so nothing more could be compared.",
            "To compare exactly, switch the sampling off, as model.eval() often does.",
        ),
        (
            "a summed loss",
            "The loss is summed over the rows, and the shares' gradients are averaged: a sum is taken for a mean.",
            "Average the loss over the rows, or multiply it by the world size.",
        ),
        (
            "uneven shards",
            "The shards are uneven: their losses cover different numbers of rows or items, yet are averaged as equals.",
            "Give each share the same number of rows, or weight each share's loss by its count.",
        ),
    )
}


def of(found: Divergence, *, has_more_rows: bool, parts: Set[str]) -> Cause:
    """With `has_more_rows`, one process was given larger batches than its code asked for. One rank has each part."""
    if cause := _of_experts(found, parts):
        return cause
    if found.quantity == "lr":
        return _of_rates(found, has_more_rows)
    if found.quantity == "weights":
        return _of_weights(found)
    ways = (of_layers, _of_clipping, _of_a_factor, _of_counts, _of_a_summed_term)
    return next(filter(None, (way(found) for way in ways)), unknown(found))


def finding(found: Divergence, cause: Cause, opening: str = "", *, without: Sequence[str] = ()) -> Finding:
    """Its message goes on from the place where it showed. The runs were `without` what was switched off."""
    one, other = found.one, found.other
    values = {
        "loss": f": {divergence.loss(other):.6g} against {divergence.loss(one):.6g}",
        "lr": f": {rates(other[0].lr)} against {rates(one[0].lr)}",
    }
    headline = opening or f"the {WHAT[found.quantity]} from one process's in step {found.step}"
    headline = f"with {' and '.join(without)} switched off, " * bool(without) + headline
    kind = "expected" if cause.is_expected else "unexplained" if cause.name == _UNKNOWN else "explained"
    return Finding(
        f"{kind}-difference",
        "warning" if cause.is_expected else "error",
        f"{headline}{values.get(found.quantity, '')}.\n{cause.why}{table(found.distances)}",
        cause.fix,
        locations=other[0].frames[:4],
    )


def rates(lr: tuple[float, ...]) -> str:
    return ", ".join(f"{rate:.4g}" for rate in dict.fromkeys(lr))


def table(distances: Mapping[str, float]) -> str:
    names = list(distances)
    width = max(map(len, names[:_MOST_NAMED]), default=0)
    rows = "".join(f"\n    {name:{width}}  by {distances[name]:.1%}" for name in names[:_MOST_NAMED])
    return rows + (f"\n    and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else "")


def _after(seen: str, cause: Cause) -> Cause:
    return cause._replace(why=f"{seen} {cause.why}")


def _first_layer(found: Divergence) -> tuple[str, str] | None:
    whole = found.one[0]
    if norm := _first_norm(found):
        return norm
    if found.quantity != "loss" or whole.is_collated_anew:
        return None
    within = 2e-2 if whole.is_rough else 2e-5 if found.step == 1 and not whole.is_on_a_gpu else 5e-4
    for name, (kind, sums) in whole.layers.items():
        parts = [step.layers[name][1] for step in found.other if name in step.layers]
        is_divided = len(parts) == len(found.other) and sums.elements in (
            sum(p.elements for p in parts),
            parts[0].elements,
        )
        if is_divided and not divergence.adds_up(sums, parts, within):
            return name, kind
    return None


def _first_norm(found: Divergence) -> tuple[str, str] | None:
    """By its running mean. The sums of a normalised output, and even the loss, may agree where its values do not."""
    whole = found.one[0]
    apart = divergence.distances(whole.buffers, found.other[0].buffers, floor=1e-3)
    norms = ((name, kind) for name, (kind, _) in whole.layers.items() if "BatchNorm" in kind and "Sync" not in kind)
    return next((norm for norm in norms if apart.get(f"{norm[0]}.running_mean", 0) > divergence.tolerance(whole)), None)


def of_layers(found: Divergence) -> Cause | None:
    if not (layer := _first_layer(found)):
        return None
    name, kind = layer
    first = f"The first layer whose output differs is {name if name == kind else f'{name} ({kind})'}"
    if "BatchNorm" in kind:
        return _after(f"{first}.", EXPECTED["BatchNorm"])
    return Cause(
        "statistics of one shard",
        f"{first}. The weights and the rows are the same, so it, or the code just before it, mixes rows, and each rank "
        "has the statistics of one shard only.",
        "Reduce those sums over the ranks with torch.distributed.nn.functional.all_reduce, or check that the layer "
        "takes the right dimension for the batch, as with batch_first=True.",
    )


def _of_experts(found: Divergence, parts: Set[str]) -> Cause | None:
    ranks, within = len(found.other), min(10 * divergence.tolerance(found.one[0]), _APART)
    if not found.factor or not found.distances or not found.distances.keys() <= parts:
        return None
    if divergence.gap(found.factor, ranks) > within:
        return None
    return Cause(
        "experts' gradients that are not averaged",
        f"The gradients of the parameters that each rank has to itself are those of one process times a constant "
        f"factor, {ranks}. An expert gets the sum from all ranks' losses, where the other gradients are averaged.",
        "Divide the experts' gradients by the world size before the step.",
    )


def _of_clipping(found: Divergence) -> Cause | None:
    clippings = [step.clipping for step in found.other if step.clipping]
    norms = [norm for norm, _ in clippings]
    if len(norms) < 2 or divergence.gap(min(norms), max(norms)) < 1e-4 or found.quantity != "gradient":
        return None
    return Cause(
        "clipping before the reduction",
        f"Each rank clipped its own gradients before the reduction: their norms were {min(norms):.4g} to "
        f"{max(norms):.4g}.",
        "Clip once, after the gradients are averaged and just before the step. Under FSDP1, where a rank has only a "
        "shard of them, call model.clip_grad_norm_(limit).",
    )


def _of_a_factor(found: Divergence) -> Cause | None:
    whole, ranks, factor = found.one[0], len(found.other), found.factor
    if factor is None:
        return None
    if found.distances and whole.clipping and (clipping := found.other[0].clipping):
        factor = clipping[0] / whole.clipping[0] if divergence.gap(clipping[0], whole.clipping[0]) > 1e-2 else factor
    within = min(10 * divergence.tolerance(whole), _APART)
    is_divided, is_multiplied = divergence.gap(factor, 1 / ranks) < within, divergence.gap(factor, ranks) < within
    size = f"1/{ranks}" if is_divided else str(ranks) if is_multiplied else f"{factor:.3g}"
    said = f"The ranks' gradients are those of one process times a constant factor, {size}."
    collectives = {name for step in found.other for name in step.collectives}
    is_loss_alike = divergence.gap(divergence.loss(found.one), divergence.loss(found.other)) < within
    if is_divided and is_loss_alike and "all_gather" in collectives:
        return Cause(
            "a gathered loss",
            f"{said} The loss is of gathered tensors, each rank gets the gradient of its own part only, and those are "
            "then averaged where they should be added.",
            "Gather with torch.distributed.nn.functional.all_gather. Multiplying the loss by the world size is right "
            "only if no parameter is used after the gather.",
        )
    if is_divided and not is_loss_alike and _is_a_plain_sum(found):
        return _after(said, EXPECTED["a summed loss"])
    if is_divided:
        how = (
            "The loss is averaged over the ranks before backward" if is_loss_alike else "The loss is that much smaller"
        )
        return Cause(
            "a second division",
            f"{said} {how}, and the average of the gradients divides by the world size a second time.",
            "Give backward each rank's own mean loss. Divide or reduce only a detached copy, for the log.",
        )
    if is_multiplied:
        return Cause(
            "a sum taken for a mean",
            f"{said} That is the world size, so the ranks' parts are added where they should be averaged.",
            "Do not multiply the loss by the world size, and divide gradients that you all-reduce yourself by it.",
        )
    return Cause("a constant factor", said, "Look for a scale of the loss or the gradients that depends on the ranks.")


def _is_a_plain_sum(found: Divergence) -> bool:
    losses = [each for step in (*found.one, *found.other) for each in step.losses]
    return {each.reduction for each in losses} <= {"sum", ""} and len({round(each.scale, 9) for each in losses}) == 1


def _of_a_summed_term(found: Divergence) -> Cause | None:
    """A term that adds up the ranks' items beside one that does not, such as a penalty on the weights."""
    terms = [step.losses[0].sums if step.losses else () for step in (*found.one, *found.other)]
    for (scale, items), *parts in zip(*terms, strict=False):
        is_unscaled = all(divergence.gap(scale, own) < 1e-6 for own, _ in parts)
        if is_unscaled and items and items == sum(count for _, count in parts):
            return _after("One of the loss's terms is summed over the rows.", EXPECTED["a summed loss"])
    return None


def _of_counts(found: Divergence) -> Cause | None:
    """One process's loss is the ranks' losses, weighed by how many items each was a mean of."""
    whole, passes = divergence.loss(found.one), list(zip(*(step.losses for step in found.other), strict=False))
    counts = [[each.items or 1 / each.scale for each in losses] for losses in passes]
    if found.quantity != "loss" or all(len(set(each)) == 1 for each in counts):
        return None
    weighed = sum(
        fmean(each.value * count for each, count in zip(losses, own, strict=True)) / fmean(own)
        for losses, own in zip(passes, counts, strict=True)
    )
    if divergence.gap(whole, weighed / (found.other[0].loss_scale or 1)) > divergence.tolerance(found.one[0]) / 10:
        return None
    uneven = next(each for each in counts if len(set(each)) > 1)
    return Cause(
        "a mean over each rank's own tokens",
        f"Each rank takes the mean over its own tokens or rows ({min(uneven):.4g} to {max(uneven):.4g} of them), "
        "and those means are averaged as equals. So the items of a rank with few weigh more.",
        "Sum the loss on each rank, all-reduce the count of items, and give backward loss * world_size / count.",
    )


def _of_rates(found: Divergence, has_more_rows: bool) -> Cause:
    one, other, ranks = found.one[0], found.other[0], len(found.other)
    if one.schedulings != other.schedulings:
        return Cause(
            "a schedule that runs at another pace",
            "The schedule runs at another pace: the ranks step their scheduler more or less often than one process "
            "does.",
            "Step it once for each optimizer step. A scheduler from accelerate's prepare steps once for each process, "
            "so multiply its length by their number, or pass step_scheduler_with_optimizer=False.",
        )
    ratios = [mine / theirs for mine, theirs in zip(other.lr, one.lr, strict=False) if theirs]
    if ratios and any(all(divergence.gap(ratio, scale) < 1e-5 for ratio in ratios) for scale in (ranks, ranks**0.5)):
        return Cause(
            "a learning rate that grows with the ranks",
            "The learning rate is scaled by the world size.",
            "That is meant where the total batch grows with the ranks. With a fixed total batch, leave the scale out.",
            is_expected=has_more_rows,
        )
    return Cause(
        "a schedule that runs at another pace",
        "The schedule runs at another pace: its length, or what it goes by, depends on the number of ranks.",
        "Give it its length in optimizer steps, as from len(loader) once the loader is divided."
        + " If you work that out from the batch size and the world size, nothing is wrong." * has_more_rows,
        is_expected=has_more_rows,
    )


def _of_weights(found: Divergence) -> Cause:
    if not found.distances.keys() & found.one[0].buffers.keys():
        return unknown(found)
    is_norm = all(name.endswith(("running_mean", "running_var")) for name in found.distances)
    return Cause(
        "BatchNorm" if is_norm else "statistics of one shard",
        "The gradients agree, but these buffers follow the statistics of one shard. DDP keeps rank 0's, and drops "
        "the rest.",
        "All-reduce the sums and counts from which they are updated.",
        is_expected=is_norm,
    )


_UNKNOWN = "an unexplained difference"
_HINTS = {
    "loss": "No layer's output was seen to differ, so look in the loss for a step that mixes rows, such as in-batch "
    "negatives or a ratio of sums, and for an argument that is split wrongly.",
    "gradient": "Look at what happens to these gradients between backward and the step.",
    "weights": "Look for a setting of the optimizer, such as weight decay, that depends on the number of ranks.",
}


def unknown(found: Divergence) -> Cause:
    return Cause(_UNKNOWN, "The cause is unknown.", _HINTS[found.quantity])
