"""What the ranks' first passes were fed, for the faults of data and of randomness."""

from collections.abc import Sequence

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Inquiry
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Event

_NO_CONSTANT = 3  # different inputs


class Fed(Event, tag="Fed", frozen=True):
    """One of the first passes, forward and backward, through a model whose gradients are averaged."""

    model: CallId
    number: int
    site: int
    seed: int
    has_a_loader: bool
    inputs: tuple[int, ...]  # a digest for each call of a model
    own: int  # in the first pass, a digest of what the layers computed before a random number was drawn
    draws: tuple[tuple[int, float], ...] = ()  # the site and a digest of each draw that has a row for each sample
    partners: tuple[int, ...] = ()  # with which the rank exchanges tensors on the way to the loss
    is_shared: bool = False  # the code has broadcast a tensor for this pass


class Feeding(Collecting[Fed]):
    """It finds nothing by itself."""

    hears = (Fed,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        return []

    def apart(self, ranks: Sequence[int]) -> list[int]:
        """Of ranks that get one batch, those that do the same with it as another, which is no partner of theirs."""
        views = {rank: heard[0].own if (heard := self.heard[rank]) else 0 for rank in ranks}
        return sorted(rank for side in wording.sides(views).values() for rank in self._unpartnered(side))

    def are_partners(self, rank: int, others: Sequence[int]) -> bool:
        return {rank, *(partner for fed in self.heard[rank][-1:] for partner in fed.partners)}.issuperset(others)

    def with_equal_inputs(self, group: dict[int, list[Fed]]) -> tuple[list[int], range]:
        """Ranks whose inputs are equal from some pass on, and those passes. Constant inputs are a benchmark's."""
        count = min(map(len, group.values()))
        for start in range(count):
            views = {
                rank: inputs
                for rank, passes in group.items()
                if not any(fed.is_shared for fed in passes)
                if len(set(inputs := tuple(fed.inputs for fed in passes[start:count]))) >= _NO_CONSTANT
                if all(map(all, inputs))
            }
            sides = [side for side in wording.sides(views).values() if len(side) > 1]
            narrow = self._unpartnered if start else self.apart  # the first pass's layers say nothing of later ones
            if sides:
                return sorted(rank for side in sides for rank in narrow(side)), range(start, count)
        return [], range(0)

    def _unpartnered(self, ranks: Sequence[int]) -> list[int]:
        return [rank for rank in ranks if not self.are_partners(rank, ranks)]

    def by_model(self) -> list[dict[int, list[Fed]]]:
        """For each set of ranks that average their gradients, each one's passes."""
        groups: dict[CallId, dict[int, list[Fed]]] = {}
        for rank, heard in enumerate(self.heard):
            if heard:
                groups.setdefault(heard[-1].model, {})[rank] = heard
        return [group for group in groups.values() if len(group) > 1]


def inherited_seed(history: History, seed: int | None) -> str:
    asked = history.asked
    if seed is None or seed != asked.torch_seed:
        return ""
    if not asked.is_callers_seed:
        return f"\nUnder seed={seed}, all ranks draw the same random numbers."
    return (
        f"\nAll ranks draw the same random numbers, since torch was seeded with {seed} before the trial, as it "
        "would be at the top of a script. Merely building a Hugging Face Trainer sets that seed."
    )


SEED_APART = (
    "Once the model and the data's split are built, give each rank a seed of its own:\n"
    "    torch.manual_seed(torch.initial_seed() + 1 + torch.distributed.get_rank())\n"
)
