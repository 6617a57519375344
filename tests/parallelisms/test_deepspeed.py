"""DeepSpeed on pretend GPUs. It is too heavy to be a dependency of the tests, so these run where it is installed."""

import importlib.util

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from trials import assert_healthy, only, run, values

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")]
each_stage = pytest.mark.parametrize("stage", range(4))


def train(rank, stage, fault=""):
    import deepspeed

    torch.manual_seed(0)
    rows, net = torch.randn(64, 8), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in net], lr=0.01)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    }
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
    if fault == "rate" and rank:
        optimizer.param_groups[0]["lr"] *= 2
    if fault == "non-finite" and rank:
        rows = rows.sqrt()
    losses = []
    for batch in DataLoader(rows, 4, sampler=None if fault == "duplicate-data" else DistributedSampler(rows)):
        engine.backward(loss := engine(batch.to(engine.device)).square().mean())
        engine.step()
        losses.append(loss.item())
    return losses


def tried(stage, fault="", **options):
    return run(lambda rank: train(rank, stage, fault), device="pretend", timeout=180, **options)


@each_stage
def test_its_steps_are_counted_and_watching_changes_nothing(stage):
    assert_healthy(watched := tried(stage))
    assert (watched.steps, watched.unwatched) == (4, ())
    if stage == 3:
        assert values(watched) == values(tried(stage, watch=False))


@pytest.mark.parametrize(
    ("stage", "fault", "kind"),
    [
        (0, "rate", "replica-divergence"),
        (2, "rate", "optimizer-divergence"),
        (1, "duplicate-data", "duplicate-data"),
        (3, "non-finite", "non-finite"),
    ],
)
def test_a_fault_is_found(stage, fault, kind):
    assert only(tried(stage, fault, steps=2), kind).ranks == ((1,) if kind == "non-finite" else (0, 1))
