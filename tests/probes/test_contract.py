"""What every probe promises. Each test starts an unwatched trial, and installs probes inside its ranks."""

import gc
import os
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from trials import replica, run, values

from ddp_notebook import _probes
from ddp_notebook._probes import PROBES, Placements, Saves

each_probe = pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.name)


def train():
    """All that it computed and drew, and weak references to all that it made."""
    rows = TensorDataset(torch.randn(16, 4))
    model, optimizer = replica(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)))
    model.module.load_state_dict(model.module.state_dict())
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    open(os.devnull).close()
    loader = DataLoader(rows, 4, sampler=DistributedSampler(rows))
    for (batch,) in loader:
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach().clone())  # gloo itself holds this one for a while
        plateau.step(total)
    weights = [tensor.tolist() for tensor in model.state_dict().values()]
    collectives = dist.group.WORLD._get_sequence_number_for_group()
    made = (rows, loader, batch, loss, model, optimizer, *model.parameters())
    return (weights, total.item(), collectives, torch.rand(()).item(), random.random()), list(map(weakref.ref, made))


def watched(*kinds):
    gc.disable()
    _probes.start(kinds)
    result, made = train()
    alive = [type(reference()).__name__ for reference in made if reference() is not None]
    _probes.finish(failed=False)
    return result, alive


@each_probe
def test_it_changes_no_result_and_keeps_nothing_alive(probe):
    unwatched, with_it = (run(watched, *kinds, watch=False) for kinds in ((), (probe,)))
    assert values(with_it) == values(unwatched)
    assert with_it.unwatched == unwatched.unwatched


def broken(*args, **kwargs):
    raise LookupError("planted")


@each_probe
@pytest.mark.parametrize("moment", ["install", "every signal"])
def test_its_failure_is_reported_and_the_training_goes_on(probe, moment):
    if moment == "every signal" and probe in (Placements, Saves):
        pytest.skip("it hears nothing of DDP on the CPU")

    def job():
        if moment == "install":
            probe.install = broken
        for method in vars(probe).values() if moment == "every signal" else ():
            if hasattr(method, "signals"):
                method.__code__ = broken.__code__
        return watched(probe)[0]

    trial = run(job, watch=False)
    assert values(trial) == [result for result, _ in values(run(watched, watch=False))]
    assert f"The {probe.name} check was switched off: LookupError: planted." in trial.unwatched
