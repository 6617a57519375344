"""Both ends of a long epoch, with torch's own samplers as the oracle."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from ddp_notebook._taps import samplers


def drawn_loader(seed, size):
    draw = random.Random(seed)
    rows, ranks = range(size + draw.randrange(99)), draw.randrange(1, 4)
    shared = DistributedSampler(rows, ranks, draw.randrange(ranks), seed % 2 == 0, seed, drop_last=draw.random() < 0.5)
    shared.set_epoch(draw.randrange(9))
    sampler = [shared, shared, RandomSampler(rows, generator=torch.Generator().manual_seed(seed)), None][seed % 4]
    return DataLoader(rows, draw.randrange(1, 65), sampler=sampler, drop_last=draw.random() < 0.3)


@pytest.mark.parametrize("size", [1000, 400_000])
@pytest.mark.parametrize("seed", range(8))
def test_the_last_batch_is_the_real_one_or_after_a_long_shuffle_as_large(seed, size):
    *_, real = drawn_loader(seed, size).batch_sampler
    loader = drawn_loader(seed, size)
    next(rest := iter(loader.batch_sampler))
    (last,), has_skipped, is_real = samplers.last_batch(loader, rest)
    assert (len(last), has_skipped, is_real) == (len(real), True, True)
    assert last == real or (size > 1000 and seed % 2 == 0)


def test_an_endless_sampler_has_no_real_last_batch():
    loader = DataLoader(range(9), 4, sampler=itertools.cycle(range(9)))
    assert samplers.length(loader) is None
    assert not samplers.last_batch(loader, iter(loader.batch_sampler)).is_real


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 6])
def test_a_shuffle_on_demand_gives_the_indices_of_the_real_one(seed):
    real = list(drawn_loader(seed, 250_000).sampler)
    with samplers.shuffle_on_demand():
        assert list(drawn_loader(seed, 250_000).sampler) == real


def test_a_long_epoch_is_not_shuffled_for_its_first_batches(monkeypatch):
    def start():
        torch.manual_seed(0)
        return [next(iter(DataLoader(range(300_000), 8, shuffle=True))).tolist(), torch.rand(()).item()]

    with torch.random.fork_rng():
        real = start()
        with samplers.shuffle_on_demand():
            monkeypatch.delattr(torch, "randperm")
            assert start() == real
            assert len(next(iter(drawn_loader(0, 10**7)))) > 0
