"""Faults of optimizers, scalers, ties and inputs that no replica shows, each beside its sound twin."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from trials import assert_healthy, found_beside_its_twin, only, replica, run, sources


def layers(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    torch.manual_seed(100 + dist.get_rank())
    return model


def mesh():
    return init_device_mesh("cpu", (2,))


def flattened(model, **options):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def train(model, optimizer=None, count=4, after=lambda step: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, count + 1):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        after(step)


def one_rank_follows_the_schedule(faulty):
    model = fully_shard(layers(), mesh=mesh())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.Adam(model.parameters()), 2)
    train(model, optimizer, after=lambda _: (dist.get_rank() == 0 or not faulty) and schedule.step())


def a_plain_scaler_on_shards(faulty):
    model = flattened(layers(), use_orig_params=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = (torch.amp.GradScaler if faulty else ShardedGradScaler)("cpu")
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(8, 4)).mean()).backward()
        if step == dist.get_rank() == 1:
            model[1].weight.grad.fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()


def unsharded_fsdp_began_apart(faulty):
    train(flattened(layers(faulty * dist.get_rank()), sharding_strategy=ShardingStrategy.NO_SHARD))


def zero_steps_at_two_rates(faulty):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(layers())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1 + faulty * dist.get_rank()))


def a_plan_parts_a_tie(faulty):
    model = layers()
    model[1].weight = model[0].weight
    both = ColwiseParallel(use_local_output=False), ColwiseParallel(input_layouts=torch.distributed.tensor.Shard(-1))
    parallelize_module(model, mesh(), dict(zip("01", both, strict=True)))
    if not faulty:
        model[1].weight = model[0].weight
    torch.manual_seed(0)
    train(model)


def a_copy_is_emptied(faulty):
    with torch.device("meta"):
        original = layers()
    original[1].weight = original[0].weight
    model = copy.deepcopy(original).to_empty(device="cpu")
    if not faulty:  # parted by the code itself
        model[1].weight = nn.Parameter(torch.empty(4, 4))
    model.load_state_dict(layers().state_dict())
    train(DistributedDataParallel(model))


def dropout_before_a_parallel_layer(faulty):
    model = nn.Sequential(nn.Dropout(), *layers())
    parallelize_module(model, mesh(), {"1": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(faulty * dist.get_rank())
    train(lambda _: model(torch.ones(8, 4)), optimizer)


def the_model_clears_only_its_own(faulty):
    model, optimizer = replica()
    scale = DistributedDataParallel(nn.PReLU())
    optimizer.add_param_group({"params": scale.parameters()})
    for batch in torch.randn(4, 8, 4):
        (model if faulty else optimizer).zero_grad(set_to_none=False)
        scale(model(batch) - 5).square().mean().backward()
        optimizer.step()


def a_twin_that_follows_or_was_forgotten(faulty):
    model, optimizer = replica(net := layers())
    twin = copy.deepcopy(net)

    def follow(step):
        if step == 5 and not faulty:
            twin.load_state_dict(net.state_dict())

    train(lambda batch: model(batch) - 2 * twin(batch), optimizer, 6, follow)


def a_frozen_layer_makes_the_targets_or_a_metric(faulty):
    (model, optimizer), frozen = replica(), nn.Linear(4, 1).requires_grad_(False)

    def forward(batch):
        output, scores = model(batch), frozen(batch)
        return output - scores if faulty else output

    train(forward, optimizer)


def a_new_head(faulty):
    optimizer = torch.optim.SGD((net := layers(dist.get_rank())).parameters(), lr=0.1)
    net[1] = nn.Linear(4, 2)
    train(DistributedDataParallel(net), optimizer if faulty else None, 1)


def resumed_from_a_distributed_checkpoint(faulty):
    import torch.distributed.checkpoint as dcp

    model = DistributedDataParallel(layers())
    train(model, optimizer := torch.optim.Adam(model.parameters()), 1)
    dcp.save({"run": {"optimizer": optimizer.state_dict()}}, checkpoint_id="saved")
    optimizer = torch.optim.Adam(model.parameters()) if faulty else optimizer
    dcp.load(state := {"run": {"optimizer": optimizer.state_dict()}}, checkpoint_id="saved")
    train(model, optimizer, 1)
    return list(state)


VARIANTS = {
    one_rank_follows_the_schedule: ("optimizer-divergence", "lr = 0.0001"),
    a_plain_scaler_on_shards: ("optimizer-divergence", "GradScalers differ in step 2"),
    unsharded_fsdp_began_apart: ("replica-divergence", "began apart"),
    zero_steps_at_two_rates: ("optimizer-divergence", "lr = 1.1"),
    a_plan_parts_a_tie: ("broken-tie", "parallelize_module(model"),
    a_copy_is_emptied: ("broken-tie", "0.weight, 1.weight"),
    dropout_before_a_parallel_layer: ("unreplicated-input", "Layer 1 (Linear)"),
    the_model_clears_only_its_own: ("stale-gradient", "gradients of weight are"),
    a_twin_that_follows_or_was_forgotten: ("stale-optimizer", "No optimizer holds"),
    a_frozen_layer_makes_the_targets_or_a_metric: ("replica-divergence", "frozen.weight"),
    a_new_head: ("stale-optimizer", "before a layer was replaced"),
    resumed_from_a_distributed_checkpoint: ("unloaded-state", "run.optimizer.state.0"),
}


@pytest.mark.parametrize("program", VARIANTS, ids=lambda program: program.__name__)
def test_the_fault_is_found_and_its_twin_is_wholly_watched(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found_beside_its_twin(program, *VARIANTS[program])


def test_outputs_that_are_gathered_before_the_step_do_not_pass_for_gradients():
    def job():
        optimizer = torch.optim.SGD((model := layers()).parameters(), lr=0.1)
        optimizer.register_step_pre_hook(lambda *_: dist.all_gather_into_tensor(torch.empty(16, 4), torch.randn(8, 4)))
        train(model, optimizer)

    assert "not known which ranks" in run(job).unwatched[0]


def scaled(rank, nan_from=None, scale=1.0, count=3, fused=False):
    model, _ = replica()
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=fused), torch.amp.GradScaler("cpu", init_scale=scale)
    for step in range(1, count + 1):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            output = model(torch.randn(8, 4))
        is_broken = rank == 1 and nan_from is not None and step >= nan_from
        scaler.scale(output.float().square().mean() / (not is_broken)).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize(("at", "count", "fused"), [(1, 3, False), (1, 3, True), (20, 30, False)])
def test_steps_that_are_all_skipped_for_a_loss_that_is_not_finite_are_a_fault(at, count, fused):
    finding = only(run(lambda rank: scaled(rank, at, count=count, fused=fused)), "non-finite")
    assert f"on rank 1 in step {at}" in finding.message
    assert "backward()" in sources(finding)[0]


def test_a_scale_that_is_still_too_high_leaves_the_training_unwatched():
    assert_healthy(trial := run(lambda rank: scaled(rank, scale=2.0**40)))
    assert "skipped every step" in trial.unwatched[0]
    assert run(lambda rank: scaled(rank, nan_from=3), steps=3).unwatched == ()
