"""Experts that are divided between the ranks, held against one process that has them all."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from trials import UNSEEDED

import ddp_notebook as dn

EXPERTS = 4


class Mixture(nn.Module):
    def __init__(self, layout):
        super().__init__()
        rank, size = dist.get_rank(), dist.get_world_size()
        self.layout, self.trunk, self.router = layout, nn.Linear(4, 4), nn.Linear(4, EXPERTS)
        numbers = torch.arange(EXPERTS)
        self.owners = (
            numbers * 3 // 2 if layout == "odd" else numbers if layout == "in turn" else numbers * size // 4
        ) % size
        self.own = numbers[self.owners == rank].tolist()
        torch.manual_seed(1 + rank)
        layers = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in self.own]
        if layout == "stacked":
            self.experts = nn.Parameter(torch.randn(len(self.own), 4, 4))
        elif layout == "by number":
            self.experts = nn.ModuleDict(dict(zip(map(str, self.own), layers, strict=True)))
        else:
            self.experts = nn.ModuleList(layers)
        self.head = nn.Linear(4, 2)

    def expert(self, place, tokens):
        if self.layout == "stacked":
            return tokens @ self.experts[place]
        return self.experts[str(self.own[place]) if self.layout == "by number" else place](tokens)

    def forward(self, rows):
        hidden = self.trunk(rows)
        weight, choice = self.router(hidden).softmax(1).max(1)
        order, out = self.owners[choice].argsort(), self.owners[choice].bincount(minlength=dist.get_world_size())
        dist.all_to_all_single(come := torch.empty_like(out), out)
        out, come = out.tolist(), come.tolist()
        dist.all_to_all_single(chosen := choice.new_empty(sum(come)), choice[order], come, out)
        tokens = all_to_all_single(torch.empty(sum(come), 4), hidden[order], come, out)
        done = sum(self.expert(place, tokens) * (chosen == number)[:, None] for place, number in enumerate(self.own))
        back = all_to_all_single(torch.empty(len(rows), 4), done, out, come)
        return self.head(hidden + weight[:, None] * back[order.argsort()])


def train(world_size, layout, averages):
    torch.manual_seed(0)
    data, net = 3 * torch.randn(64, 4), Mixture(layout)
    experts = {name: parameter for name, parameter in net.named_parameters() if name.startswith("experts")}
    names = [*experts, *(f".{name}" for name in experts)]  # DDP's reducer has a dot before the model's own
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, names)
    model, optimizer = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), lr=0.05)
    for batch in DataLoader(data, 8, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        for parameter in experts.values() if averages else ():
            parameter.grad /= world_size
        optimizer.step()


def compare(*args):
    return dn.compare(train, args, nprocs=2, device="cpu", timeout=120, seed=UNSEEDED)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("layout", ["in blocks", slow("in turn"), slow("by number"), slow("stacked")])
def test_healthy_experts_agree_with_one_process(layout):
    comparison = compare(layout, True)
    assert (comparison.steps, comparison.findings) == (4, ()), str(comparison)


@pytest.mark.parametrize(("layout", "named"), [("stacked", "experts[2:4]"), slow("in turn", "experts.")])
def test_experts_gradients_that_are_not_averaged_are_named(layout, named):
    (finding,) = (comparison := compare(layout, False)).findings
    assert (comparison.first_difference.quantity, comparison.first_difference.step) == ("gradient", 1)
    assert ("Divide the experts' gradients" in finding.fix, named in finding.message) == (True, True), finding


@pytest.mark.slow
def test_experts_in_an_unknown_order_are_undecided_and_no_fault():
    assert [finding.kind for finding in compare("odd", True).findings] == ["undecided"]
