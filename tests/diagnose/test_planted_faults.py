"""Generated programs, with one silent fault planted or none, under each way of spreading a model."""

import random
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset
from trials import assert_healthy, run

KINDS = (
    *("replica-divergence", "non-finite", "duplicate-data", "stale-shuffle", "dropped-data", "same-randomness"),
    *("stale-optimizer", "unloaded-state", "lost-gradient", "unsynced-metric", "file-race"),
)
RANKS = {"ddp": 2, "fsdp": 2, "hybrid": 4, "tensor and fsdp": 4}


class Program(NamedTuple):
    spread: str
    width: int
    rows: int
    dropout: float
    optimizer: str
    accumulation: int
    workers: int

    @classmethod
    def draw(cls, spread, seed):
        pick = random.Random(f"{spread} {seed}").choice
        dropout = 0 if "tensor" in spread else pick([0, 0.2])
        return cls(spread, pick([6, 10]), pick([3, 5]), dropout, pick(["SGD", "AdamW"]), pick([1, 2]), pick([0, 0, 2]))


class Gate(nn.Module):
    floor = 1.0

    def forward(self, hidden):
        return (hidden.square() + self.floor).log()


def spread_out(module, how):
    """The model, and the group whose ranks each have data of their own."""
    if how == "ddp":
        return DistributedDataParallel(module), dist.group.WORLD
    if how == "tensor and fsdp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(module, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return fully_shard(module, mesh=mesh["data"]), mesh["data"].get_group()
    shape, names = ((2, 2), ("replicate", "shard")) if how == "hybrid" else ((2,), None)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    fully_shard(module.up, mesh=mesh)
    return fully_shard(module, mesh=mesh), dist.group.WORLD


def train(rank, program, fault, folder):
    torch.manual_seed(0)
    width, module = program.width, nn.Sequential()
    data, temperature = torch.randn(24 * program.rows, 4), nn.Linear(4, 4)
    layers = {
        "up": nn.Linear(4, width),
        "down": nn.Linear(width, 4),
        "gate": Gate(),
        "drop": nn.Dropout(program.dropout),
    }
    for name, layer in (layers | {"head": nn.Linear(4, 4)}).items():
        module.add_module(name, layer)
    saved = module.state_dict()
    module.load_state_dict({"net." * (fault == "unloaded-state") + key: saved[key] for key in saved}, strict=False)
    model, group = spread_out(module, program.spread)
    own, shares = group.rank(), group.size()
    trained = module.head if fault == "stale-optimizer" else model
    optimizers = [getattr(torch.optim, program.optimizer)(trained.parameters(), lr=0.01)]
    if fault == "replica-divergence":
        optimizers.append(torch.optim.SGD(temperature.parameters(), lr=0.01))
    else:
        temperature.requires_grad_(False)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0])
    if fault == "dropped-data":
        data = Subset(data, range(own, len(data), shares))
    sampler = DistributedSampler(data, shares, 0 if fault == "duplicate-data" else own)
    loader = DataLoader(data, 1 + program.rows // 2, sampler=sampler, num_workers=program.workers)
    torch.manual_seed(1 if fault in ("same-randomness", "duplicate-data") else 1 + own)
    for epoch in range(2):
        sampler.set_epoch(0 if fault == "stale-shuffle" else epoch)
        for number, batch in zip(range(4), loader, strict=False):
            module.gate.floor = -1e9 if (fault, rank, number) == ("non-finite", 1, 2) else 1.0
            queries, keys = temperature(model(batch + torch.randn_like(batch))).chunk(2, dim=1)
            parts = [keys]
            if fault == "lost-gradient" or (fault is None and program.rows == 3):
                dist.all_gather(parts := [torch.empty(keys.shape) for _ in range(shares)], keys.contiguous(), group)
                parts[own] = parts[own] if fault else keys
            (loss := (queries @ torch.cat(parts).T).square().mean()).backward()
            for optimizer in optimizers if (number + 1) % program.accumulation == 0 else ():
                optimizer.step()
                optimizer.zero_grad()
        if fault != "unsynced-metric":
            dist.all_reduce(loss := loss.detach())
        plateau.step(loss.item())
        if rank == 0 or fault == "file-race":
            torch.save({"epoch": epoch}, folder / "last.pt")
        dist.barrier()
        assert fault == "file-race" or torch.load(folder / "last.pt") == {"epoch": epoch}
        dist.barrier()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spread", RANKS)
def test_the_planted_fault_is_the_only_finding(spread, kind, tmp_path):
    trial = run(train, Program.draw(spread, kind), kind, tmp_path, nprocs=RANKS[spread])
    assert [finding.kind for finding in trial.findings] == [kind], str(trial)
    assert not trial.unwatched
    if kind == "non-finite":
        (finding,) = trial.findings
        assert (finding.ranks, finding.locations[0].source) == ((1,), "return (hidden.square() + self.floor).log()")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spread", RANKS)
def test_without_one_there_is_none(spread, seed, tmp_path):
    trial = run(train, Program.draw(spread, seed), None, tmp_path, nprocs=RANKS[spread])
    assert_healthy(trial)
    assert not trial.unwatched
