"""`separate-copies`: ranks that stepped an optimizer, and never exchanged a tensor."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding, name_ranks


def find(history: History) -> list[Finding]:
    alone = {rank: record.at(record.alone.site) for rank, record in enumerate(history.ranks) if record.alone}
    if not alone:
        return []
    frames = next(iter(alone.values()))
    who = "each trained a copy of its own" if len(alone) > 1 else "trained alone"
    return [
        Finding(
            "separate-copies",
            "error" if history.asked.steps else "warning",
            f"{wording.sentence(name_ranks(alone))} {who}{wording.at(frames)}.{wording.quote(frames)}\n"
            "No tensor passed between the ranks, so no gradient was averaged.",
            "Wrap the model before the first step, and train through the wrapper:\n"
            "    model = torch.nn.parallel.DistributedDataParallel(model)\n"
            "Give a Lightning Trainer that is built inside the function devices=world_size.",
            ranks=tuple(alone),
            locations=wording.locations([frames]),
        )
    ]
