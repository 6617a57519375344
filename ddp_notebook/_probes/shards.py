"""Reads from a DataLoader how it claims to order and divide its data."""

import collections
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.dropped import Division

_MOST_PARTS, _LONGEST_LIST, _TELLING = 256, 16, 256
_NOT_PARTS = (type, types.ModuleType, types.FunctionType, torch.Tensor)


@dataclass(frozen=True)
class SamplingPlan:
    """It outlives the loader, so it holds no data set."""

    sampler: str
    shuffled: bool | None  # None where only running it can tell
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


def plan(loader: Any) -> SamplingPlan:
    sampler = sampler_of(loader)
    name = type(sampler).__name__
    # A subclass with an order of its own may draw with replacement, and then overlap is no fault.
    order = getattr(type(sampler), "__iter__", None)
    if order is DistributedSampler.__iter__:
        settings = tuple((key, int(getattr(sampler, key))) for key in ("seed", "epoch", "rank", "num_replicas"))
        share = (sampler.num_samples, len(sampler.dataset)) if sampler.num_replicas > 1 else None
        return SamplingPlan(name, sampler.shuffle, settings, share, _as_part(loader.dataset)[1])
    is_in_order = order is SequentialSampler.__iter__ or type(sampler) in (list, range)
    shuffled = order in (RandomSampler.__iter__, SubsetRandomSampler.__iter__) or (False if is_in_order else None)
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset):
        return SamplingPlan(type(dataset).__name__, _has_a_shuffling_stage(dataset) or None, (), None, int)
    if order is SubsetRandomSampler.__iter__ or type(sampler) in (list, range):
        return SamplingPlan(name, shuffled, (), _share(getattr(sampler, "indices", sampler), dataset), int)
    walks_all = order is SequentialSampler.__iter__ or (order is RandomSampler.__iter__ and not sampler.replacement)
    if type(dataset) is Subset and walks_all:
        return SamplingPlan(name, shuffled, (), *_as_part(dataset))
    return SamplingPlan(name, shuffled, (), None, int)


def length(loader: Any) -> int:
    """Its batches, or 0 where that cannot be known without running code of the user's."""
    if isinstance(loader.dataset, IterableDataset) or not (found := _distributed_sampler(loader)):
        return 0
    outer = found[0] if loader.batch_sampler is None else loader.batch_sampler
    return len(outer) if hasattr(outer, "__len__") and not _is_users(type(outer).__len__) else 0


def division(loader: Any) -> Division | None:
    """How a DistributedSampler divides this loader's data, and what else may have done so."""
    if not (found := _distributed_sampler(loader)):
        return None
    sampler, outer = found
    data = loader.dataset
    data = data.tensors[0] if type(data) is TensorDataset else data
    whole, own = 0, tuple[int, ...]()
    if type(data) is Subset and (share := _share(data.indices, data.dataset)):
        whole, own = share[1], tuple(sorted(map(int, data.indices))[:_TELLING])
    elif type(data) is torch.Tensor and data.dim() and len(data) and data[0].numel() and data.stride(0):
        row = data[0].numel()
        whole = data.untyped_storage().nbytes() // data.element_size() // row
        own = tuple((data.storage_offset() + n * data.stride(0)) // row for n in range(min(len(data), _TELLING)))
    return Division(sampler.rank, sampler.num_replicas, sampler.num_samples, len(sampler.dataset), outer, whole, own)


def is_dealt_out(loader: Any) -> bool:
    """Whether the ranks take its samples or batches in turn, by other means than a DistributedSampler."""
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    step = (
        loader.sampler.step if type(loader.sampler) is range else _attributes(loader.batch_sampler).get("num_processes")
    )
    return ranks > 1 and step == ranks


def counts(dataset: object) -> dict[str, int]:
    """The whole numbers in a data set that its own code goes by."""
    return {
        f"{path}.{name}": value
        for path, part in parts(dataset, "dataset")
        for name, value in _attributes(part).items()
        if type(value) is int and name in _names_behind(part, "__iter__", "__getitem__")
    }


def parts(obj: object, name: str) -> Iterator[tuple[str, object]]:
    """It and the first things that it holds, with their paths. None of their code runs."""
    queue, seen = collections.deque([(name, obj)]), {id(obj)}
    while queue:
        path, part = queue.popleft()
        yield path, part
        held = [(f"{path}.{key}", value) for key, value in _attributes(part).items()]
        if type(part) in (list, tuple) and isinstance(part, (list, tuple)) and len(part) <= _LONGEST_LIST:
            held = [(f"{path}[{position}]", value) for position, value in enumerate(part)]
        for entry in held:
            if len(seen) < _MOST_PARTS and id(entry[1]) not in seen:
                seen.add(id(entry[1]))
                queue.append(entry)


def _attributes(obj: object) -> dict[str, Any]:
    if issubclass(type(obj), _NOT_PARTS):
        return {}
    try:
        return {key: value for key, value in object.__getattribute__(obj, "__dict__").items() if type(key) is str}
    except (AttributeError, TypeError):
        return {}


def _distributed_sampler(loader: Any) -> tuple[Any, str] | None:
    """With the class that stands between it and the loader, if that is not torch's own."""
    outer, sampler = "", loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(4):
        if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
            return (sampler, outer) if sampler.num_replicas > 1 else None
        outer = outer or ("" if type(sampler) is BatchSampler else type(sampler).__name__)
        held = _attributes(sampler)
        sampler = held.get("batch_sampler", held.get("sampler"))
    return None


def _has_a_shuffling_stage(stream: object) -> bool:
    """Libraries' stages shuffle with generators of their own, which nothing hears, and are known by their class."""
    return any(
        "shuffl" in type(part).__name__.lower() and _attributes(part).get("_enabled", True)
        for _, part in parts(stream, "")
        if hasattr(type(part), "__iter__") and not _is_users(type(part).__iter__)  # type: ignore[attr-defined]
    )


def _is_users(function: object) -> bool:
    return isinstance(function, types.FunctionType) and frames.is_users(function.__code__.co_filename)


def _names_behind(obj: object, *methods: str) -> set[str]:
    """The names in these methods of the user's, and in the methods that they name."""
    names, waiting = set[str](), list(methods)
    while waiting:
        method: Any = getattr(type(obj), waiting.pop(), None)
        if _is_users(method):
            inner = (const for const in method.__code__.co_consts if isinstance(const, types.CodeType))
            fresh = {name for code in (method.__code__, *inner) for name in code.co_names} - names
            names |= fresh
            waiting += fresh
    return names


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
