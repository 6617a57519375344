"""Gets at both ends of a long epoch, in a time that does not grow with its length."""

import collections
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from ddp_notebook._internals import patching

_MOST_WALKED = 125_000  # samples, on the way to the last batch
_LONG = range(250_000, 2**32 // 20)  # data sets. Above that, torch shuffles by another rule.
_HEAD = 16_384  # indices of a shuffle that are drawn one by one


class LastBatch(NamedTuple):
    indices: list[Any]  # of that one batch, or empty if the sampler has already ended
    has_skipped: bool
    is_real: bool  # in its size at least


def length(loader: Any) -> int | None:
    """Its batches, if it knows."""
    if not isinstance(loader.dataset, IterableDataset):
        return _length_of(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    samples, size = _length_of(loader.dataset), loader.batch_size or 1  # after len(loader), torch would check it
    return samples and int(samples // size if loader.drop_last else -(-samples // size))


def sizes(loader: Any) -> list[int]:
    """Of its data set, and of this rank's share."""
    return [size for name in ("dataset", "sampler") if (size := _length_of(getattr(loader, name, None)))]


def _length_of(part: Any) -> int | None:
    try:
        return len(part)
    except Exception:  # the user's __len__ ran. If the training asks too, the failure is reported there.
        return None


def last_batch(loader: Any, rest: Iterator[Any]) -> LastBatch:
    """`rest` is what the loader's sampler has yet to give."""
    if not (following := list(itertools.islice(rest, 1))):
        return LastBatch([], False, True)
    most = max(_MOST_WALKED // (len(following[0]) or 1 if hasattr(following[0], "__len__") else 1), 1)
    if (length(loader) or 0) <= most:
        walked = collections.deque(enumerate(itertools.islice(rest, most), 1), 1)
        count, last = walked[0] if walked else (0, following[0])
        return LastBatch([last], count > 0, count < most)
    if type(batcher := loader.batch_sampler) is not BatchSampler:
        return LastBatch(following, True, False)
    samples = len(batcher.sampler)  # type: ignore[arg-type]
    end = samples - samples % batcher.batch_size * batcher.drop_last
    places = range(end - (end % batcher.batch_size or batcher.batch_size), end)
    return LastBatch([_in_order(batcher.sampler, places) or following[0][: len(places)]], True, True)


def _in_order(sampler: Any, places: range) -> list[Any]:
    """Empty where the order is not fixed. Which samples a shuffle puts last is chance, so any will do."""
    order = getattr(type(sampler), "__iter__", None)
    if order is DistributedSampler.__iter__ and not sampler.shuffle:
        return [(sampler.rank + place * sampler.num_replicas) % len(sampler.dataset) for place in places]
    if order is SequentialSampler.__iter__:
        return list(places)
    return list(sampler[places.start : places.stop]) if type(sampler) in (list, range) else []


def shuffle_on_demand() -> patching.Patch:
    """Until the result is closed, torch's samplers list a long epoch only if it is read far into. Its order stays.

    That rests on how torch shuffles, so each is first held against the original.
    """

    def examples() -> list[Any]:
        rows: Any = range(999)
        return [DistributedSampler(rows, 3, 1, seed=5), RandomSampler(rows, generator=_seeded(5))]

    patches = patching.Patch()
    for ours, theirs, start in zip(examples(), examples(), (_start_of_share, _start_of_shuffle), strict=True):
        original = type(ours).__iter__
        if list(itertools.islice(start(original, ours), 32)) == list(itertools.islice(original(theirs), 32)):
            patches.enter_context(patching.wrap((type(ours), "__iter__"), functools.partial(_if_long, start)))
    return patches


def _if_long(start: Callable[..., Iterator[int]], original: Callable[[Any], Iterator[int]], sampler: Any) -> Any:
    if isinstance(sampler, RandomSampler):
        is_plain = not sampler.replacement and sampler.num_samples == len(sampler.data_source)
        size = sampler.num_samples if is_plain else 0
    else:
        size = len(sampler.dataset)
    return start(original, sampler) if size in _LONG else original(sampler)


def _start_of_share(original: Callable[[Any], Iterator[int]], sampler: Any) -> Iterator[int]:
    head = _shuffled(len(sampler.dataset), _seeded(sampler.seed + sampler.epoch)) if sampler.shuffle else range(_HEAD)
    return _then(itertools.islice(head, sampler.rank, None, sampler.num_replicas), original, copy.copy(sampler))


def _start_of_shuffle(original: Callable[[Any], Iterator[int]], sampler: Any) -> Iterator[int]:
    twin = copy.copy(sampler)
    if sampler.generator is None:
        twin.generator = _seeded(int(torch.empty((), dtype=torch.int64).random_().item()))
    else:
        twin.generator = sampler.generator.clone_state()
        torch.randperm(64, generator=sampler.generator)  # so that the next epoch differs
    yield from _then(_shuffled(sampler.num_samples, twin.generator.clone_state()), original, twin)


def _then(head: Iterator[int], original: Callable[[Any], Iterator[int]], sampler: Any) -> Iterator[int]:
    count = 0
    for index in head:
        count += 1
        yield index
    yield from itertools.islice(original(sampler), count, None)


def _shuffled(size: int, generator: torch.Generator) -> Iterator[int]:
    """The start of `torch.randperm`, whose Fisher-Yates shuffle settles the first places first."""
    moved: dict[int, int] = {}
    for place in range(_HEAD):
        other = place + int(torch.randint(size - place, (), generator=generator, device="cpu"))
        yield moved.get(other, other)
        moved[other] = moved.get(place, place)


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
