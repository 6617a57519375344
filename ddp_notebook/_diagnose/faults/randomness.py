"""`same-randomness`: ranks, or loader workers, that draw the same noise or augmentations for different data."""

import collections

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Inquiry
from ddp_notebook._diagnose.faults.feeding import SEED_APART, Fed, Feeding, inherited_seed
from ddp_notebook._diagnose.faults.separate_copies import SeparateCopies
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Event

_FINE = "It is fine if the draws are meant to be shared."


class Augmented(Event, tag="Augmented", frozen=True):
    """A data set drew random numbers for the first batches of a pass that fed training."""

    model: CallId
    sites: tuple[int, ...]
    indices: tuple[int, ...]
    draws: tuple[tuple[tuple[str, int], ...], ...]  # for each worker, the generators and their states afterwards
    seed: int


class SameRandomness(Collecting[Augmented]):
    hears = (Augmented,)
    yields_to = (SeparateCopies,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        feeding = inquiry.state_of(Feeding)
        noise = next(filter(None, (self._noise(feeding, group) for group in feeding.by_model())), None)
        return [finding for finding in (noise, self._among_workers() or self._among_ranks(feeding)) if finding]

    def _noise(self, feeding: Feeding, group: dict[int, list[Fed]]) -> Finding | None:
        shared: dict[tuple[int, int], set[float]] = collections.defaultdict(set)  # by rank and site
        repeating, _ = feeding.with_equal_inputs(group)  # which is duplicate-data
        for passes in zip(*group.values(), strict=False):
            by_rank = dict(zip(group, passes, strict=True))
            drawers = collections.defaultdict(list)
            for rank, fed in by_rank.items():
                for site, digest in () if fed.is_shared else fed.draws:
                    drawers[digest].append((rank, site))
            for digest, sites in drawers.items():
                ranks = [rank for rank, _ in sites]
                for rank, site in sites if _differ(group, ranks) else ():
                    if rank not in repeating and not feeding.are_partners(rank, ranks):
                        shared[rank, site].add(digest)
        if not (proven := sorted(key for key, digests in shared.items() if len(digests) > 1)):
            return None
        ranks = sorted({rank for rank, _ in proven})
        stacks = [self.history.ranks[rank].at(site) for rank, site in proven if rank == ranks[0]]
        return Finding(
            "same-randomness",
            "warning",
            f"{wording.sentence(name_ranks(ranks))} draw the same random numbers for different data"
            f"{wording.at(stacks[0])}.{wording.quote(stacks[0])}\nSo a step sees only one rank's worth of noise."
            f"{inherited_seed(self.history, group[ranks[0]][0].seed)}",
            SEED_APART + _FINE,
            ranks=tuple(ranks),
            locations=wording.locations(stacks),
        )

    def _among_workers(self) -> Finding | None:
        repeated = {
            rank: (event, name)
            for rank, heard in enumerate(self.heard)
            for event in heard[::-1]
            for (name, _), count in collections.Counter(draw for worker in event.draws for draw in worker).items()
            if count > 1
        }
        if not repeated:
            return None
        event, name = next(iter(repeated.values()))
        return self._finding(
            list(repeated),
            event,
            f"The loader's workers on {name_ranks(repeated)}",
            f"Each has a copy of {name} in the same state.",
            "Seed it in each worker from torch.initial_seed(), which differs between workers and between epochs, or "
            f"draw from torch's own generator. {_FINE}",
        )

    def _among_ranks(self, feeding: Feeding) -> Finding | None:
        drawers: dict[tuple[CallId, tuple[str, int]], dict[int, Augmented]] = collections.defaultdict(dict)
        for rank, heard in enumerate(self.heard):
            for event in heard[:1]:
                for draw in event.draws[0]:
                    drawers[event.model, draw][rank] = event
        for (_, (name, _)), events in drawers.items():
            ranks = [rank for rank in events if not feeding.are_partners(rank, list(events))]
            if ranks and len({event.indices for event in events.values()}) > 1:
                event = events[ranks[0]]
                why = f"They draw from {name} in the same state.{inherited_seed(self.history, event.seed)}"
                fix = f"{SEED_APART}Do the same for NumPy, random and any generator that the data set holds. {_FINE}"
                return self._finding(ranks, event, wording.sentence(name_ranks(ranks)), why, fix)
        return None

    def _finding(self, ranks: list[int], event: Augmented, who: str, why: str, fix: str) -> Finding:
        stacks = [self.history.ranks[ranks[0]].at(site) for site in event.sites]
        loader = next((stack for stack in stacks[-2:] if stack), ())
        message = f"{who} draw the same augmentations for different samples{wording.at(loader)}.{wording.quote(loader)}"
        return Finding(
            "same-randomness", "warning", f"{message}\n{why}", fix, (), tuple(ranks), wording.locations(stacks)
        )


def _differ(group: dict[int, list[Fed]], ranks: list[int]) -> bool:
    return len({tuple(fed.inputs for fed in group[rank][:2]) for rank in ranks}) > 1
