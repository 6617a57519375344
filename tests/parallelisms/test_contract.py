"""What every way of training in parallel promises. A new record needs a line in `BUILDERS`."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from trials import assert_healthy, only, run, values

from ddp_notebook._parallelisms import PARALLELISMS

STEPS = 4


def ddp(net):
    return (model := DistributedDataParallel(net)), torch.optim.SGD(model.parameters(), lr=0.1)


def zero(net):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return (model := DistributedDataParallel(net)), ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)


def local_sgd(net):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model, optimizer = ddp(net)
    return model, PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(period=2))


def fsdp2(net):
    from torch.distributed.fsdp import fully_shard

    return (model := fully_shard(net)), torch.optim.SGD(model.parameters(), lr=0.1)


def fsdp1(net):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(net, device_id=torch.device("cpu"))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def by_hand(net):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for parameter in net.parameters():
        parameter.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad))
    return net, optimizer


BUILDERS = {"Ddp": ddp, "Zero": zero, "LocalSgd": local_sgd, "DTensors": fsdp2, "Fsdp1": fsdp1, "Unwrapped": by_hand}
ELSEWHERE = {"DeepSpeed"}  # it has a step of its own, and test_deepspeed.py
each_way = pytest.mark.parametrize("build", BUILDERS.values(), ids=lambda build: build.__name__)


def train(build, fault=""):
    """The losses, and what was still alive after the function let go of it."""
    gc.disable()
    torch.manual_seed(0)
    rows = TensorDataset(torch.randn(8 * STEPS, 4))
    model, optimizer = build(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)))
    loader = DataLoader(rows, 4, sampler=None if fault == "duplicate-data" else DistributedSampler(rows))
    losses, outputs = [], []
    for number, (batch,) in enumerate(loader):
        optimizer.zero_grad()
        output = model(batch * torch.nan if fault == "non-finite" and number == dist.get_rank() == 1 else batch)
        (loss := output.square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
        outputs.append(weakref.ref(output))
    del output, loss
    return losses, [reference() is not None for reference in outputs]


def test_every_record_has_a_program():
    assert {*BUILDERS, *ELSEWHERE} == {record.__name__ for record in PARALLELISMS}


@each_way
def test_watching_changes_nothing_finds_nothing_and_counts_each_step_once(build):
    watched = run(train, build)
    assert_healthy(watched)
    assert values(watched) == values(run(train, build, watch=False))
    assert (watched.steps, run(train, build, steps=2).steps) == (STEPS, 2)


@each_way
@pytest.mark.parametrize("fault", ["non-finite", "duplicate-data"])
def test_a_fault_is_found(build, fault):
    assert only(run(train, build, fault), fault).ranks == ((1,) if fault == "non-finite" else (0, 1))


def broken(*args, **kwargs):
    raise LookupError("planted")


@pytest.mark.parametrize("record", [each for each in PARALLELISMS if each.__name__ in BUILDERS])
def test_a_record_that_fails_says_so_and_the_training_goes_on(record):
    def job():
        record.claim = broken
        return train(BUILDERS[record.__name__])[0]

    trial = run(job)
    assert values(trial) == [losses for losses, _ in values(run(train, BUILDERS[record.__name__], watch=False))]
    assert not trial.findings
    assert f"The {record.name} check was switched off: LookupError: planted." in trial.unwatched
