"""`out-of-memory`, now or after some steps, and what would help."""

import dataclasses
from collections.abc import Sequence

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._estimate.hardware import GpuModel
from ddp_notebook._findings import Finding, Location, count
from ddp_notebook._results.estimate import Holder, Moment, Saving, gib
from ddp_notebook._results.usage import Change, MemoryRequest, Usage

_LEAST_SAVING = 0.02  # of the peak
_SAFE_SHARE = 0.8  # of the room, which leaves the allocator some for its broken blocks
_FIRST_WITH_BFLOAT16 = (8, 0)
_MOST_TOLD = 4
_SOON = 10_000  # steps; growth that fills the GPU later than this may be a buffer that has an end
_MOMENTS: dict[Moment, str] = {
    "setup": "before the first forward pass",
    "forward": "in the forward pass of step {}",
    "backward": "in the backward pass of step {}",
    "step": "in the optimizer's step {}",
    "between": "outside the model's passes",
}
_CHANGES: dict[Change, tuple[str, str]] = {
    "meta": ("Build it on the meta device", 'with torch.device("meta"): ..., then shard, then to_empty(device="cuda")'),
    "own GPU": (
        "Keep each rank off the first GPU",
        'torch.cuda.set_device(local_rank), and map_location="cpu" to load',
    ),
    "gather": ("Save shards, or gather to the CPU", "torch.distributed.checkpoint.save, or cpu_offload=True"),
    "sharding": ("Shard it over the GPUs", "fully_shard on each of {layers} and then on the model, or ZeRO stage 3"),
    "more GPUs": ("Shard over twice as many GPUs", "keep the same batch on each"),
    "units": ("Shard each layer by itself", "fully_shard on each of {layers} too, or an auto_wrap_policy for them"),
    "checkpointing": ("Checkpoint activations", "torch.utils.checkpoint around each of {layers}"),
    "batch": ("Halve the batch", "accumulate gradients over two batches to keep the global batch"),
    "length": ("Halve the size of a sample", "shorter sequences or smaller images, since a batch has only one"),
    "autocast": ("Compute in 16 bits", 'torch.autocast("cuda", torch.bfloat16)'),
    "bfloat16": ("Keep the weights in 16 bits", "model.to(torch.bfloat16), which rounds small updates away"),
    "fused": ("Use a fused optimizer", "fused=True, so that its step makes no copies"),
    "bucket view": ("Let DDP's buckets be the gradients", "gradient_as_bucket_view=True"),
}


def with_strays(usages: Sequence[Usage], nprocs: int, gpu: GpuModel | None) -> tuple[Usage, ...]:
    """Rank 0's GPU also holds what its peers put there, and their allocators keep that memory once it is freed."""
    if not usages or usages[0].rank or not (strays := (nprocs - 1) * max(each.on_first_gpu for each in usages)):
        return tuple(usages)
    first = usages[0]
    is_full = gpu is not None and first.peak + strays > gpu.room
    crowded = dataclasses.replace(
        first,
        peak=first.peak + strays,
        reserved=first.reserved + strays,
        parts={**first.parts, "other": first.parts.get("other", 0) + strays},
        refused=first.refused or (first.at_peak if is_full else None),
        holders=tuple(sorted([Holder("other", strays, "(other ranks)"), *first.holders], key=lambda each: -each.size)),
        peaks_after={change: peak + strays for change, peak in first.peaks_after.items()} | {"own GPU": first.peak},
    )
    return crowded, *usages[1:]


def savings(usage: Usage, gpu: GpuModel | None) -> tuple[Saving, ...]:
    """The greatest first."""
    changes = dict(_CHANGES)
    if gpu and gpu.capability < _FIRST_WITH_BFLOAT16:
        changes["autocast"] = changes["autocast"][0], 'torch.autocast("cuda", torch.float16), with a GradScaler'
        del changes["bfloat16"]
    found = [
        Saving(change, how.format(layers=usage.layers or "the layers"), usage.peaks_after[key])
        for key, (change, how) in changes.items()
        if usage.peaks_after.get(key, usage.peak) < usage.peak * (1 - _LEAST_SAVING)
    ]
    return tuple(sorted(found, key=lambda saving: saving.peak))


def out_of_memory(
    usages: Sequence[Usage], usage: Usage, gpu: GpuModel | None, helps: Sequence[Saving], *, is_whole: bool
) -> list[Finding]:
    if gpu is None or usage.refused is None or usage.at_peak is None:
        return []
    refused, worst, frames = usage.refused, usage.at_peak, _frames(usage.refused.location)
    need = f"{'' if is_whole else 'at least '}{gib(usage.peak)}"
    opening = f"It needs {need} on a GPU, and the {gpu.name} has room for {gib(gpu.room)}."
    advice = [_advice(each, usage.peak, gpu.room) for each in helps[:_MOST_TOLD]]
    if usage.peak <= gpu.room:
        opening = (
            f"Its {need} of tensors would fit the {gpu.name}'s {gib(gpu.room)}, but the allocator's free blocks are "
            "too broken up."
        )
        advice.insert(0, "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, so that free blocks can join.")
    lines = [
        opening,
        f"Rank {usage.rank} would run out {_when(refused, usage)}, asking for {gib(refused.size)}{wording.at(frames)}."
        f"{wording.quote(frames)}",
    ]
    if _when(worst, usage) != _when(refused, usage):
        lines.append(f"The peak comes {_when(worst, usage)}{wording.at(_frames(worst.location))}.")
    fix = "\n- ".join(["Make one or more of these changes. Each saving is for that change alone.", *advice])
    return [
        Finding(
            "out-of-memory",
            "error",
            "\n".join(lines),
            fix if advice else "Use a larger GPU, or hold less at once. The lines that hold most are in .holders.",
            ranks=tuple(each.rank for each in usages if each.refused),
            locations=tuple(dict.fromkeys([*frames, *_frames(worst.location)])),
        )
    ]


def growth(usage: Usage, gpu: GpuModel | None) -> list[Finding]:
    if (grown := usage.growth) is None:
        return []
    frames = _frames(grown.location)
    left = usage.steps + max(gpu.room - usage.peak, 0) // grown.per_step + 1 if gpu and grown.per_step else None
    is_soon = left is not None and left <= min(_SOON, grown.last_step or _SOON)
    lines = [f"Memory grows by {gib(grown.per_step)} with each step"]
    lines[0] += f", and would fill the GPU in about {count(left or 0, 'step')}." if is_soon else "."
    if is_soon and grown.epoch_steps and (left or 0) > grown.epoch_steps:
        is_soon = False
        lines.append(f"It does fit if that is freed after each epoch, which has {count(grown.epoch_steps, 'step')}.")
    if not grown.per_step:
        lines.clear()
    if frames:
        lines.append(f"Most of what is never freed is made{wording.at(frames)}:{wording.quote(frames)}")
    if grown.graphs:
        lines.append("Each step's loss is kept with its graph, which also grows in the machine's own memory.")
    return [
        Finding(
            "out-of-memory",
            "error" if is_soon else "warning",
            "\n".join(lines),
            "Keep loss.item() or loss.detach(), and not the loss. Move outputs that you collect with .detach().cpu(), "
            "and compute metrics under torch.no_grad(). Detach a state that one step hands to the next.",
            ranks=(usage.rank,),
            locations=tuple(dict.fromkeys([*frames, *_frames(grown.graphs)])),
        )
    ]


def _advice(saving: Saving, peak: int, room: int) -> str:
    enough = ", which is enough" * (saving.peak <= _SAFE_SHARE * room)
    return f"{saving.change}, to save about {gib(peak - saving.peak)}{enough}: {saving.how}."


def _when(request: MemoryRequest, usage: Usage) -> str:
    if request.step > usage.steps > 0 and request.moment == "forward":  # an evaluation's, as a rule
        return f"in a forward pass after step {usage.steps}"
    return _MOMENTS[request.moment].format(request.step)


def _frames(location: Location | None) -> list[Location]:
    return [location] if location else []
