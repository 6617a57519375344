"""`optimizer-divergence`: optimizers or scalers that differ between ranks which each step a part of one model."""

from collections.abc import Mapping

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry
from ddp_notebook._diagnose.faults.divergence import ReplicaDivergence
from ddp_notebook._diagnose.faults.unwrapped import UnwrappedDivergence
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._diagnose.state.matching import Matching
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Frequent


class Tuned(Frequent, tag="Tuned", frozen=True):
    """What an optimizer or a scaler went by in one step."""

    ranks: CallId
    name: str  # its class
    layout: int  # a digest of an optimizer's parameters and groups
    step: int
    site: int
    is_scaler: bool
    settings: tuple[tuple[str, str], ...]


class OptimizerDivergence(Fault):
    yields_to = (ReplicaDivergence, UnwrappedDivergence)
    hears = (Tuned,)

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._matching = Matching[Tuned]()
        self._first: Mapping[int, Tuned] = {}

    def hear(self, rank: int, event: Tuned) -> None:
        key = event.name, event.layout, event.step
        if not self._first and (by_rank := self._matching.add(event.ranks, key, rank, event)) and _differing(by_rank):
            self._first = by_rank

    def find(self, inquiry: Inquiry) -> list[Finding]:
        if not self._first:
            return []
        names, some = _differing(self._first), self._first[min(self._first)]
        rows = {rank: tuple(f"{n} = {dict(each.settings)[n]}" for n in names) for rank, each in self._first.items()}
        frames = self.history.ranks[min(self._first)].at(some.site)
        if some.is_scaler:
            fix = (
                "A GradScaler sees only the gradients that its own rank holds. Under FSDP use ShardedGradScaler, from "
                "torch.distributed.fsdp.sharded_grad_scaler. In a model that you split yourself, let all ranks agree "
                "on an overflow before they step. Or train in bfloat16, which needs no scaler."
            )
        else:
            fix = (
                "Give the scheduler the same numbers on every rank, step it on every rank, "
                "and load the optimizer's checkpoint on every rank. Reduce a metric before a scheduler sees it."
            )
        return [
            Finding(
                "optimizer-divergence",
                "error",
                f"The ranks' {some.name}s differ in step {some.step}{wording.at(frames)}, so the parts of one model "
                f"are trained differently.{wording.quote(frames)}\n\n{wording.table(rows)}",
                fix,
                ranks=tuple(wording.odd_ranks(rows)),
                locations=wording.locations([frames]),
            )
        ]


def _differing(by_rank: Mapping[int, Tuned]) -> list[str]:
    """Of the settings that every rank has."""
    every = [dict(event.settings) for event in by_rank.values()]
    return [name for name in every[0] if all(name in own for own in every) and len({own[name] for own in every}) > 1]
