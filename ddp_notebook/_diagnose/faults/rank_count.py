"""`rank-count`: a script that starts another number of processes than the trial has ranks."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry, Role
from ddp_notebook._findings import Finding


class RankCount(Fault):
    role = Role.REFUSAL

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history = self.history
        if history.wanted is None:
            return []
        count, size, frames = history.wanted.count, len(history.ranks), history.wanted.frames[::-1]
        return [
            Finding(
                "rank-count",
                "error",
                f"The script starts {count} of its own ranks{wording.at(frames)}, and this trial runs {size}"
                f"{' on nodes' * (count == size or history.asked.played_nodes > 1)}.{wording.quote(frames)}",
                "Leave out nprocs, nnodes and nodes. The trial then takes its number of ranks from the script.",
                locations=wording.locations([frames]),
            )
        ]
