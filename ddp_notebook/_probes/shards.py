"""Reads from a DataLoader how it claims to order and divide its data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)


@dataclass(frozen=True)
class Plan:
    """It outlives the loader, so it holds no data set."""

    sampler: str
    shuffled: bool
    settings: tuple[tuple[str, int], ...]
    share: tuple[int, int] | None  # None unless the loader walks a shard without repeats
    resolve: Callable[[int], int]  # from the sampler's index to one in the whole data set


def sampler_of(loader: Any) -> Any:
    batches = loader.batch_sampler
    return batches.sampler if type(batches) is BatchSampler else batches or loader.sampler


def may_follow_seed(loader: Any) -> bool:
    """Whether the global seed may decide what the loader gives."""
    sampler = sampler_of(loader)
    is_fixed = isinstance(sampler, (DistributedSampler, SequentialSampler, list, range))
    return not is_fixed and getattr(sampler, "generator", None) is None


def plan(loader: Any) -> Plan:
    sampler = sampler_of(loader)
    name = type(sampler).__name__
    # A subclass with an order of its own may draw with replacement, and then overlap is no fault.
    order = getattr(type(sampler), "__iter__", None)
    if order is DistributedSampler.__iter__:
        settings = tuple((key, int(getattr(sampler, key))) for key in ("seed", "epoch", "rank", "num_replicas"))
        share = (sampler.num_samples, len(sampler.dataset)) if sampler.num_replicas > 1 else None
        return Plan(name, sampler.shuffle, settings, share, _as_part(loader.dataset)[1])
    shuffled = order in (RandomSampler.__iter__, SubsetRandomSampler.__iter__)
    dataset = loader.dataset
    if order is SubsetRandomSampler.__iter__ or type(sampler) in (list, range):
        return Plan(name, shuffled, (), _share(getattr(sampler, "indices", sampler), dataset), int)
    walks_all = order is SequentialSampler.__iter__ or (order is RandomSampler.__iter__ and not sampler.replacement)
    if type(dataset) is Subset and walks_all:
        return Plan(name, shuffled, (), *_as_part(dataset))
    return Plan(name, shuffled, (), None, int)


def _as_part(dataset: Any) -> tuple[tuple[int, int] | None, Callable[[int], int]]:
    """A Subset's `share` and `resolve`. One that oversamples repeats by design, so its own positions are kept."""
    share = _share(dataset.indices, dataset.dataset) if type(dataset) is Subset else None
    if not share:
        return None, int
    indices = dataset.indices
    return share, lambda index: int(indices[index])


def _share(indices: Any, whole: Any) -> tuple[int, int] | None:
    """None for indices that were drawn with replacement."""
    listed = indices.tolist() if hasattr(indices, "tolist") else indices
    if not hasattr(whole, "__len__") or not all(type(index) is int for index in listed):
        return None
    return (len(listed), len(whole)) if len(set(listed)) == len(listed) else None
