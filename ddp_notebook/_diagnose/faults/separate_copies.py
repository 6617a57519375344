"""`separate-copies`: ranks that stepped an optimizer, and exchanged nothing that could carry what they learnt."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry, Role
from ddp_notebook._diagnose.faults.divergence import MAY_MEET
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.events import Event

_WRAP = (
    "Wrap the model before the first step, and train through the wrapper:\n"
    "    model = torch.nn.parallel.DistributedDataParallel(model)\n"
    "Give a Lightning Trainer that is built inside the function devices=world_size."
)
_WIDEN = "The model is wrapped. Give the wrapper a process group or a device mesh that holds the other ranks too."


class Alone(Event, tag="Alone", frozen=True):
    """At its end, the rank has stepped an optimizer at `site` and has exchanged no gradient, weight or activation."""

    site: int
    start: int | None = None  # a digest of the weights that it began from
    has_exchanged: bool = False  # other things, such as a loss
    is_wrapped: bool = False  # by a wrapper that has no other rank in its group


class SeparateCopies(Fault):
    role = Role.LAST_RESORT
    hears = (Alone,)

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._alone: dict[int, Alone] = {}

    def hear(self, rank: int, event: Alone) -> None:
        self._alone[rank] = event

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history = self.history
        alone = {rank: history.ranks[rank].at(event.site) for rank, event in sorted(self._alone.items())}
        has_exchanged = any(event.has_exchanged for event in self._alone.values())
        # One learner among ranks that serve it is no copy.
        if len(alone) <= has_exchanged or not inquiry.has_ended_well(history):
            return []
        frames = next(iter(alone.values()))
        who = "each trained a copy of its own" if len(alone) > 1 else "trained alone"
        passed = "Neither gradients nor weights" if has_exchanged else "No tensor"
        # Copies that began equal may be about to meet, as in local SGD.
        starts = {event.start for event in self._alone.values()}
        may_meet = bool(history.asked.steps) and len(alone) > len(starts) == 1 and None not in starts
        return [
            Finding(
                "separate-copies",
                "error" if history.asked.steps and not may_meet else "warning",
                f"{wording.sentence(name_ranks(alone))} {who}{wording.at(frames)}.{wording.quote(frames)}\n"
                f"{passed} passed between the ranks, so no gradient was averaged.",
                (_WIDEN if any(event.is_wrapped for event in self._alone.values()) else _WRAP) + MAY_MEET * may_meet,
                ranks=tuple(alone),
                locations=wording.locations([frames]),
            )
        ]
