"""`unreplicated-input`: a tensor that a tensor-parallel layer takes to be the same on several ranks, and is not."""

from collections.abc import Mapping

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry
from ddp_notebook._diagnose.faults.divergence import ReplicaDivergence
from ddp_notebook._diagnose.faults.non_finite import NonFiniteNumbers
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._diagnose.state.matching import Matching
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Event

_TOLERANCE = 0.02  # of the largest value; GPUs need not compute one thing to the same bit


class TakenForReplica(Event, tag="TakenForReplica", frozen=True):
    """A plain tensor became a replicated DTensor, unchecked."""

    among: CallId
    number: int
    layer: str  # empty for the gradient of a DTensor that was made plain
    step: int
    site: int
    is_by_a_plan: bool  # of torch's, and not by the user's own `from_local`
    values: tuple[float, ...]  # some of its elements


class UnreplicatedInput(Fault):
    hears = (TakenForReplica,)

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._matching = Matching[TakenForReplica]()
        self._first: dict[bool, Mapping[int, TakenForReplica]] = {}  # an input, and a gradient

    def hear(self, rank: int, event: TakenForReplica) -> None:
        by_rank = self._matching.add(event.among, (event.number, event.layer), rank, event)
        if any(_differ(event.values, other.values) for other in by_rank.values()):
            self._first.setdefault(bool(event.layer), by_rank)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        if not self._first:
            return []
        by_rank = self._first[max(self._first)]
        some = by_rank[min(by_rank)]
        if inquiry.state_of(ReplicaDivergence).was_apart_in(some.step):
            return []
        if not some.layer and inquiry.found.get(NonFiniteNumbers):  # one rank's NaN makes the gradients differ
            return []
        frames = self.history.ranks[min(by_rank)].at(some.site)
        ranks, places = tuple(sorted(by_rank)), wording.locations([frames])
        if not some.layer:
            message = (
                f"A replicated DTensor becomes a plain tensor{wording.at(frames)}.{wording.quote(frames)}\n"
                f"torch takes its gradient to be the same on {name_ranks(ranks)}, and in step {some.step} it is not. "
                "Each rank computes another loss from it, and nothing adds up their gradients."
            )
            fix = (
                "Compute the same loss on every rank of a tensor-parallel group, from the same labels and the whole "
                "output. If each is meant to compute a part, say so with to_local(grad_placements=[Partial()])."
            )
            return [Finding("unreplicated-input", "warning", message, fix, (), ranks, places)]
        return [
            Finding(
                "unreplicated-input",
                "error" if some.is_by_a_plan else "warning",
                f"{some.layer} takes its input to be the same on {name_ranks(ranks)}, and in step {some.step} it "
                f"is not{wording.at(frames)}.{wording.quote(frames)}\n"
                "Each rank computes its part from another tensor, so what they add up is the output for none of them.",
                "Give the ranks of a tensor-parallel group the same batch and the same dropout masks. Divide the data "
                "by the data-parallel dimension alone:\n"
                '    DistributedSampler(data, mesh["dp"].size(), mesh["dp"].get_local_rank())\n'
                "If each rank is meant to bring its own rows, say so in the plan, with input_layouts=Shard(0).",
                ranks=ranks,
                locations=places,
            )
        ]


def _differ(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    largest = max(map(abs, (*one, *other)), default=0)
    return len(one) != len(other) or any(abs(a - b) > _TOLERANCE * largest for a, b in zip(one, other, strict=True))
