"""`uneven-data`: loaders of different lengths, which a smoke test has cut to one."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Inquiry
from ddp_notebook._diagnose.faults.separate_copies import SeparateCopies
from ddp_notebook._findings import Finding, Location, count, name_ranks
from ddp_notebook._protocol.events import Event

_FOR_TRAINING = (
    "Give every rank as many batches: a DistributedSampler does, and so does stopping at the smallest len(loader), "
    "found with dist.all_reduce. Or train inside `with model.join():`."
)
_FOR_EVALUATION = "Keep collectives out of this loop: call model.module, and reduce the totals once, after it."


class PassLength(Event, tag="PassLength", frozen=True):
    """The real length of a pass that trains, or has collectives for each batch."""

    site: int
    batches: int
    is_training: bool
    is_cut: bool


class UnevenData(Collecting[PassLength]):
    hears = (PassLength,)
    yields_to = (SeparateCopies,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        loops: dict[tuple[Location, ...], dict[int, PassLength]] = {}
        for rank, heard in enumerate(self.heard):
            for event in heard:
                if not (event.is_training and self.history.life.is_cycled):
                    loops.setdefault(self.history.ranks[rank].at(event.site), {}).setdefault(rank, event)
        return [
            _finding(frames, by_rank)
            for frames, by_rank in loops.items()
            if len({each.batches for each in by_rank.values()}) > 1 and any(each.is_cut for each in by_rank.values())
        ][:1]


def _finding(frames: tuple[Location, ...], by_rank: dict[int, PassLength]) -> Finding:
    fewest = min(each.batches for each in by_rank.values())
    short = [rank for rank, each in by_rank.items() if each.batches == fewest]
    rows = {rank: (count(each.batches, "batch", "batches"),) for rank, each in by_rank.items()}
    return Finding(
        "uneven-data",
        "warning",
        f"The ranks' loaders differ in length{wording.at(frames)}.{wording.quote(frames)}\n\n{wording.table(rows)}\n\n"
        f"In the real run, {name_ranks(short)} will leave this loop first, and the others then wait in a collective. "
        "The smoke test ended it on all ranks at once.",
        f"{_FOR_TRAINING if by_rank[short[0]].is_training else _FOR_EVALUATION} It is fine if your code ends the loop "
        "on all ranks together.",
        ranks=tuple(by_rank),
        locations=wording.locations([frames]),
    )
