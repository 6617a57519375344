"""`dropped-data`: data that is divided twice, or for more ranks than there are, so that an epoch misses a part."""

from dataclasses import dataclass

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Inquiry
from ddp_notebook._diagnose.faults.separate_copies import SeparateCopies
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Event


@dataclass(frozen=True)
class Division:
    """What a DistributedSampler does."""

    rank: int
    replicas: int
    share: int
    size: int  # of the data set that it was given
    outer: str = ""  # a sampler that stands between it and the loader
    whole: int = 0  # where that data set is cut from a larger one: the size of that,
    own: tuple[int, ...] = ()  # and the first of its places in it


class Sharded(Event, tag="Sharded", frozen=True):
    """A pass that fed training."""

    model: CallId
    sites: tuple[int, ...]
    division: Division
    samples: int  # that the whole pass gives, with its last batch taken as full


class DroppedData(Collecting[Sharded]):
    hears = (Sharded,)
    yields_to = (SeparateCopies,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        if not all(self.heard):
            return []
        for events in zip(*self.heard, strict=False):
            if found := _twice(events) or _cut_before(events) or _for_more_ranks(events):
                (seen, whole, why, fix), first = found, events[0]
                stacks = [self.history.ranks[0].at(site) for site in first.sites]
                frames = next(filter(None, stacks), ())
                message = f"An epoch covers only about {seen:,} of {whole:,} samples, on all ranks together"
                message += f"{wording.at(frames)}.{wording.quote(frames)}\n{why}"
                ranks = tuple(range(len(events)))
                return [Finding("dropped-data", "error", message, fix, (), ranks, wording.locations(stacks))]
        return []


_Found = tuple[int, int, str, str]


def _twice(events: tuple[Sharded, ...]) -> _Found | None:
    first, ranks = events[0], len(events[0].model[0].members)
    division = first.division
    if not division.outer or ranks < 2 or not 0.75 / ranks <= first.samples / division.share <= min(1.5 / ranks, 0.75):
        return None
    return (
        first.samples * division.replicas,
        division.size,
        f"Its DistributedSampler gives each rank a share, and {division.outer} then divides that share again.",
        "Leave out the DistributedSampler, since the loader is divided for you, or do not hand the loader over.",
    )


def _cut_before(events: tuple[Sharded, ...]) -> _Found | None:
    divisions = {event.division.rank: event.division for event in events}.values()
    first, places = events[0].division, [place for division in divisions for place in division.own]
    if len(divisions) < 2 or len({division.whole for division in divisions}) > 1 or not first.own:
        return None
    if len(set(places)) < len(places):
        return None
    return (
        sum(division.share for division in divisions),
        sum(division.size for division in divisions),
        "Each rank already has a part of the data set, and a DistributedSampler then divides that part again.",
        "Divide it once: give the DistributedSampler the whole data set, or leave the sampler out. Under Lightning, "
        "Trainer(use_distributed_sampler=False) does so.",
    )


def _for_more_ranks(events: tuple[Sharded, ...]) -> _Found | None:
    first, shares = events[0].division, len({event.division.rank for event in events})
    if first.replicas <= len(events) or len({event.division.replicas for event in events}) > 1:
        return None
    return (
        shares * first.share,
        first.size,
        f"Its DistributedSampler cuts {first.replicas} shares, and only {shares} are trained on.",
        "Leave out num_replicas and rank, so that the sampler takes them from the process group.",
    )
