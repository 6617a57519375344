"""`separate-copies`: ranks that stepped an optimizer, and never exchanged a tensor."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry, Role
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.events import Event


class Alone(Event, tag="Alone", frozen=True):
    """At its end, the rank has stepped an optimizer at `site` and has exchanged no tensor."""

    site: int


class SeparateCopies(Fault):
    role = Role.LAST_RESORT
    hears = (Alone,)

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._sites: dict[int, int] = {}

    def hear(self, rank: int, event: Alone) -> None:
        self._sites[rank] = event.site

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history = self.history
        alone = {rank: history.ranks[rank].at(site) for rank, site in sorted(self._sites.items())}
        if not alone or not inquiry.has_ended_well(history):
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
