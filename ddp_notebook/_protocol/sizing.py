"""What an estimate asks of its ranks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

STEPS = 4  # the first makes the optimizer's state, and DDP rebuilds its buckets in the second
MOST_RANKS = 32  # that are run
Forwarding = Literal["stages", "periods", ""]  # what of the later code is run early; stages come with periods


@dataclass(frozen=True)
class Sizing:
    """Asks for a run in which only `ranks` exist, and large tensors have no content."""

    folder: str
    ranks: tuple[int, ...]
    gpu_name: str
    capacity: int  # bytes, as the GPU would tell the code
    room: int | None  # what of that the allocator may take; None for no limit
    capability: tuple[int, int]  # CUDA's major and minor number
    brings_forward: Forwarding = "stages"

    def file(self, rank: int) -> Path:
        return Path(self.folder, f"rank-{rank}.json")
