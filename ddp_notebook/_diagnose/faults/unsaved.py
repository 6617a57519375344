"""`unsaved-state`: ranks give a distributed checkpoint different tensors under one key."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Inquiry
from ddp_notebook._diagnose.faults.divergence import ReplicaDivergence
from ddp_notebook._diagnose.faults.separate_copies import SeparateCopies
from ddp_notebook._diagnose.faults.unwrapped import UnwrappedDivergence
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.events import Event


class SavedTensors(Event, tag="SavedTensors", frozen=True):
    """Those that are not sharded, in the rank's first distributed checkpoint."""

    path: str
    site: int
    digests: tuple[tuple[str, int], ...]


class UnsavedState(Collecting[SavedTensors]):
    hears = (SavedTensors,)
    yields_to = (SeparateCopies, ReplicaDivergence, UnwrappedDivergence)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        given: dict[tuple[str, str], dict[int, int]] = {}
        for rank, heard in enumerate(self.heard):
            for saved in heard:
                for key, digest in saved.digests:
                    given.setdefault((saved.path, key), {})[rank] = digest
        if not (lost := {key: by_rank for (_, key), by_rank in given.items() if len(set(by_rank.values())) > 1}):
            return []
        key, ranks = next(iter(lost.items()))
        frames = self.history.ranks[min(ranks)].at(self.heard[min(ranks)][0].site)
        others = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
        return [
            Finding(
                "unsaved-state",
                "warning",
                f"The ranks save different tensors as {key!r}{others}{wording.at(frames)}.{wording.quote(frames)}\n"
                "A distributed checkpoint keeps one rank's copy of a plain tensor, and every rank will load that one.",
                f'Give each rank a key of its own, as in f"{key}_{{rank}}", or save a sharded DTensor. If any '
                "rank's copy will do, it is fine.",
                ranks=tuple(ranks),
                locations=wording.locations([frames]),
            )
        ]
