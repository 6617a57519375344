"""Past the first steps, weights are reported less often. A fault that starts there is still found."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from trials import assert_healthy, only, run


def train(rank, fault, at, steps=90):
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 4)).square().mean()
        (loss * (float("nan") if (fault, step) == ("non-finite", at) else 1)).backward()
        if (fault, step) == ("replica-divergence", at):
            model.module.weight.grad += rank
        optimizer.step()


@pytest.mark.parametrize("at", [67, 90])
@pytest.mark.parametrize("fault", ["replica-divergence", "non-finite"])
def test_late_fault_is_found(fault, at):
    only(run(train, fault, at), fault)


def test_long_healthy_run_has_no_finding():
    assert_healthy(run(train, "", 0))
