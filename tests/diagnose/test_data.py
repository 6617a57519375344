import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, Subset, random_split
from trials import assert_healthy, only, replica, run


def data(seed=0, rows=48):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def sharded(dataset):
    return DataLoader(dataset, 4, sampler=DistributedSampler(dataset))


class Stream(IterableDataset):
    def __init__(self, start=0, step=1):
        self.rows = data()[start::step]

    def __iter__(self):
        return iter(self.rows)


def fit(make_loader, rank, epochs=2, pick=lambda batch, rank: batch, each_epoch=lambda loader, epoch: None):
    model, optimizer = replica()
    loader, held_out = make_loader(rank), DataLoader(data(9), 8)
    for epoch in range(epochs):
        each_epoch(loader, epoch)
        next(iter(held_out))
        for batch in loader:
            model(pick(batch, rank)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            for batch in held_out:
                model.module(batch)


def set_epoch(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)


@pytest.mark.parametrize(
    ("make_loader", "words"),
    [
        (lambda rank: DataLoader(data(), 4), "SequentialSampler does not divide"),
        (lambda rank: DataLoader(data(), 4, num_workers=1, persistent_workers=True), "does not divide"),
        (lambda rank: DataLoader(Stream(), 4), "IterableDataset"),
        (lambda rank: DataLoader(data(), 4, sampler=DistributedSampler(data(), 2, 0)), "rank=0"),
        (lambda rank: DataLoader(data(), 4, sampler=DistributedSampler(data(), seed=rank * 9)), "seed=9"),
        (lambda rank: DataLoader(random_split(data(), [24, 24], seeded(rank))[rank], 4), "shards that overlap"),
        (lambda rank: sharded(random_split(data(), [40, 8], seeded(rank))[0]), "in different orders"),
        (lambda rank: sharded(data(rows=200)[torch.randperm(200, generator=seeded(rank))]), "in different orders"),
    ],
)
def test_ranks_that_train_on_the_same_data_are_told_why(make_loader, words):
    trial = run(fit, make_loader, kwargs={"each_epoch": set_epoch})
    assert words in only(trial, "duplicate-data").message


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda rank: DataLoader(data(rank), 4),
        lambda rank: DataLoader(data(), 4, shuffle=True, generator=seeded(rank)),
        lambda rank: DataLoader(data(), 4, sampler=RandomSampler(data(), True, 24, seeded(rank))),
        lambda rank: DataLoader(data(), 4, sampler=DistributedSampler(data(), shuffle=False)),
        lambda rank: DataLoader(data()[:47], 4, sampler=DistributedSampler(data()[:47])),
        lambda rank: DataLoader(data(rank), 4, sampler=DistributedSampler(data(), seed=rank * 9)),
        lambda rank: DataLoader(torch.ones(48, 4), 4, sampler=DistributedSampler(data())),
        lambda rank: DataLoader(Subset(data(), torch.randint(48, (24,), generator=seeded(rank))), 4),
        lambda rank: DataLoader(Stream(rank, 2), 4),
        lambda rank: sharded(data(rows=100).repeat(2, 1)),
        lambda rank: sharded(Subset(data(), [*range(48), *range(24)])),
        lambda rank: sharded(random_split(data(), [40, 8], seeded(0))[0]),
    ],
)
def test_ranks_that_rightly_differ_or_overlap_get_no_finding(make_loader):
    assert_healthy(run(fit, make_loader, kwargs={"each_epoch": set_epoch}))


def test_one_batch_sliced_by_rank_is_not_duplicate_data():
    assert_healthy(run(fit, lambda rank: DataLoader(data(), 4), kwargs={"pick": lambda batch, rank: batch[rank::2]}))


def test_a_sampler_that_is_never_told_the_epoch_is_stale():
    trial = run(fit, lambda rank: DataLoader(data(), 4, sampler=DistributedSampler(data())))
    assert "set_epoch" in only(trial, "stale-shuffle").fix


def test_reseeding_before_each_epoch_is_stale():
    options = {"each_epoch": lambda loader, epoch: torch.manual_seed(0)}
    trial = run(fit, lambda rank: DataLoader(data(rank), 4, shuffle=True), kwargs=options)
    assert "same random state" in only(trial, "stale-shuffle").message
