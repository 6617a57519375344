"""Whole loops on several ranks, held against one process."""

import random
from pathlib import Path

import language_models
import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from trials import UNSEEDED, contents

import ddp_notebook as dn
from ddp_notebook._display import markup, outlines


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compare(target, args=(), device="cpu", **options):
    return dn.compare(target, args, nprocs=2, device=device, timeout=180, seed=UNSEEDED, **options)


def first(comparison):
    return comparison.first_difference and (comparison.first_difference.quantity, comparison.first_difference.step)


def differences(comparison):
    return [finding for finding in comparison.findings if finding.kind.endswith("difference")]


TARGETS = {
    "ddp": lambda is_planted, folder: (language_models.plain, (is_planted,)),
    "fsdp": lambda is_planted, folder: (language_models.sharded, (is_planted,)),
    "lightning": lambda is_planted, folder: language_models.lightning(is_planted),
    "hugging face": lambda is_planted, folder: language_models.hugging_face(folder, is_planted),
}


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.slow
def test_a_transformer_agrees_for_fifty_steps_and_a_planted_factor_is_named(name, tmp_path):
    healthy = compare(*TARGETS[name](False, tmp_path), steps=50)
    assert (healthy.steps, first(healthy), differences(healthy)) == (50, None, []), str(healthy)
    assert healthy.notes == ("Dropout was switched off in the runs whose numbers were compared.",)
    planted = compare(*TARGETS[name](True, tmp_path), steps=3)
    assert first(planted) == ("loss", 1), str(planted)
    assert "a constant factor, 1/2" in differences(planted)[0].message
    assert not planted.ok


class Centred(nn.Module):
    def forward(self, rows):
        return rows - rows.mean(0)


def loop(rank, world_size, fault="", device="cpu"):
    torch.manual_seed(0)
    data, device = torch.randn(64, 4), torch.device(device, rank if device == "cuda" else 0)
    middle = {"statistics": Centred(), "norm": nn.BatchNorm1d(6), "norm and factor": nn.BatchNorm1d(6)}
    net = nn.Sequential(nn.Linear(4, 6), middle.get(fault, nn.Identity()), nn.ReLU(), nn.Dropout(), nn.Linear(6, 1))
    model, by_hand = DistributedDataParallel(net.to(device)), fault == "clipping"
    decay = 0.1 * world_size if fault == "decay" else 0
    optimizer = torch.optim.SGD(net.parameters(), 0.02 * (world_size if fault == "rate" else 1), weight_decay=decay)
    passes = 2 // world_size if fault == "accumulates" else 1
    for number, batch in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data)), 1):
        batch = batch.to(device)
        output = (net if by_hand else model)(batch)
        loss = (output - (torch.rand_like(output) if fault == "draws" else 1)).square().mean() / passes
        (loss * (world_size if "factor" in fault and (number > 2 or fault != "late factor") else 1)).backward()
        if fault in ("clipping", "clipped factor"):
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
        for parameter in net.parameters() if by_hand else ():
            dist.all_reduce(parameter.grad)
            parameter.grad /= world_size
        if number % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
    if rank == 0:
        torch.save(net.state_dict(), "last.pt")


@pytest.mark.parametrize(
    ("fault", "where", "severity", "words"),
    [
        ("late factor", ("loss", 3), "error", "constant factor, 2"),
        ("statistics", ("loss", 1), "error", "first layer whose output differs is 1 (Centred)"),
        ("norm", ("loss", 1), "warning", "BatchNorm"),
        ("norm and factor", ("loss", 1), "error", "with BatchNorm switched off"),
        ("clipping", ("gradient", 1), "error", "before the reduction"),
        ("clipped factor", None, "warning", "only clipping"),
        ("rate", ("lr", 1), "warning", "scaled by the world size"),
        ("decay", ("weights", 1), "error", "The cause is unknown"),
    ],
)
def test_the_first_difference_and_its_cause(fault, where, severity, words):
    comparison = compare(loop, (fault,))
    assert first(comparison) == where, str(comparison)
    assert (differences(comparison)[0].severity, words in differences(comparison)[0].message) == (severity, True)


@pytest.mark.parametrize(("fault", "device"), [("", "cpu"), ("accumulates", "cpu"), ("", "pretend")])
def test_a_healthy_loop_agrees(fault, device):
    comparison = compare(loop, (fault, "cuda" if device == "pretend" else "cpu"), device=device)
    assert (comparison.steps, comparison.findings) == (8, ()), str(comparison)
    assert ("on pretend GPUs" in str(comparison).splitlines()[0]) == (device == "pretend")


def diffuses(factor=1.0, by="torch"):
    torch.manual_seed(0)
    data, model = torch.randn(32, 4), DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    for batch in DataLoader(data, 4, sampler=DistributedSampler(data)):
        noise, times = torch.randn_like(batch), torch.randint(1, 10, (len(batch), 1))
        if by == "numpy":
            times = torch.from_numpy(numpy.random.choice(10, (len(batch), 1)))
        elif by == "python":
            times = torch.tensor([[random.random()] for _ in batch])
        optimizer.zero_grad()
        loss = (model(batch + noise * times / 10) - noise).square().mean()
        (loss * (factor if dist.get_world_size() > 1 else 1)).backward()
        optimizer.step()


@pytest.mark.parametrize("by", ["torch", pytest.param("numpy", marks=pytest.mark.slow)])
def test_noise_and_times_for_each_sample_are_joined_as_data(by):
    healthy = compare(diffuses, (1.0, by))
    assert (healthy.steps, healthy.findings) == (4, ()), str(healthy)
    assert first(compare(diffuses, (0.5, by))) == ("loss", 1)


def updates_by_hand():
    model = DistributedDataParallel(nn.Linear(4, 4))
    for _ in range(3):
        model.zero_grad()
        model(torch.ones(2, 4) + dist.get_rank()).square().mean().backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad


@pytest.mark.parametrize(
    "call", [(diffuses, (1.0, "python")), pytest.param((updates_by_hand,), marks=pytest.mark.slow)]
)
def test_a_loop_that_cannot_be_compared_is_undecided(call):
    comparison = compare(*call)
    assert (comparison.steps, comparison.ok, first(comparison)) == (0, False, None)
    assert [finding.kind for finding in comparison.findings] == ["undecided"]
    assert "undecided under DDP" in comparison.summary
    assert "works" not in comparison.summary


def sums(setting):
    torch.manual_seed(0)
    data, model = torch.randn(32, 4), DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    scaler = torch.amp.GradScaler("cpu", enabled=setting == "scaler")
    for batch in DataLoader(data, 4, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=setting == "autocast"):
            loss = nn.functional.mse_loss(model(batch), batch, reduction="sum")
        if setting == "penalty":
            loss = loss + 3 * model.module.weight.square().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("setting", ["autocast", "scaler", "penalty"])
def test_a_summed_loss_is_named_whatever_is_beside_it(setting):
    (finding,) = compare(sums, (setting,)).findings
    assert "a sum is taken for a mean" in finding.message


def shards(way, is_faulty):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    torch.manual_seed(0)
    data, net = torch.randn(32, 4), nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    if way == "hybrid":
        model = fully_shard(net, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards")))
    else:
        model = FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=way == "fsdp1 originals")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(data, 4, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        (model(batch).square().mean() / (dist.get_world_size() if is_faulty else 1)).backward()
        optimizer.step()


@pytest.mark.parametrize("way", ["fsdp1", "fsdp1 originals", "hybrid"])
@pytest.mark.slow
def test_older_and_hybrid_sharding_are_really_compared(way):
    healthy = compare(shards, (way, False))
    assert (healthy.steps, healthy.findings) == (4, ()), str(healthy)
    assert first(compare(shards, (way, True))) == ("loss", 1)


def test_a_script_that_uses_ranks_is_not_tried_under_data_parallel():
    Path("train.py").write_text("import torch.distributed as dist\ndist.init_process_group('gloo')\ndist.barrier()\n")
    comparison = compare("train.py")
    assert (comparison.rows[1].verdict, comparison.trials["dp"].ranks) == ("skipped", ())


def test_the_files_are_those_of_a_run_with_dropout():
    compare(loop)
    compared = contents()
    dn.trial(loop, nprocs=2, device="cpu", seed=UNSEEDED)
    assert contents() == compared


def test_batches_that_are_padded_apart_are_collated_anew():
    def train():
        torch.manual_seed(0)
        data = [torch.randint(1, 9, (2 + number % 7,)) for number in range(32)]
        model = DistributedDataParallel(nn.Embedding(9, 3, padding_idx=0))
        optimizer = torch.optim.Adam(model.parameters())
        pad = lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True)  # noqa: E731
        for batch in DataLoader(data, 2, sampler=DistributedSampler(data), collate_fn=pad, num_workers=1):
            optimizer.zero_grad()
            model(batch).sum(1).square().mean().backward()
            optimizer.step()

    comparison = compare(train)
    assert (comparison.steps, differences(comparison)) == (8, []), str(comparison)


def test_a_script_is_compared_and_the_result_is_drawn_and_saved(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "torch.manual_seed(0)\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "for _ in range(4):\n"
        "    optimizer.zero_grad()\n"
        "    rows = torch.randn(8, 4).chunk(dist.get_world_size())[dist.get_rank()]\n"
        "    (model(rows).square().mean() / dist.get_world_size()).backward()\n"
        "    optimizer.step()\n"
    )
    comparison = compare("train.py")
    assert [(f.kind, f.locations[0].line) for f in comparison.findings] == [("explained-difference", 9)]
    again = dn.load(comparison.save(tmp_path / "saved.json"))
    assert (again.first_difference, again.steps) == (comparison.first_difference, 4)
    assert "They part in step 1" in markup.render(outlines.outline(again))


@pytest.mark.parametrize(
    ("build", "lacking"),
    [
        (lambda folder: language_models.hugging_face(folder), ""),
        (lambda folder: language_models.hugging_face(folder, save_only_model=True), "the optimizer, the schedule"),
        (lambda folder: language_models.hugging_face(folder, ignore_data_skip=True), "the place in the data"),
        (lambda folder: language_models.lightning(dropout=0, count=48), ""),
        (lambda folder: language_models.lightning(count=48), "the random state"),
        (lambda folder: language_models.lightning(dropout=0), "the place in the data"),
    ],
)
def test_a_resumed_run_is_held_against_the_unbroken_one(build, lacking, tmp_path):
    target, before = build(tmp_path / "out"), contents()
    comparison = compare(*target, steps=6, resume_at=3)
    assert (comparison.steps, bool(first(comparison))) == (3, bool(lacking)), str(comparison)
    assert [lacking in f.message for f in differences(comparison)] == [True] * bool(lacking)
    assert contents() == before


def test_batch_norm_is_named_where_the_losses_happen_to_agree():
    def train():
        torch.manual_seed(0)
        data = torch.randn(64, 4)
        model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in DataLoader(data, 8, sampler=DistributedSampler(data)):
            optimizer.zero_grad()
            loss = model(batch).pow(3).mean()
            (loss - loss.detach() + 1).backward()
            optimizer.step()

    (found,) = differences(compare(train, steps=2))
    assert found.kind == "expected-difference"
    assert "BatchNorm" in found.message


def test_model_is_compared_whatever_holds_it():
    def train(world_size):
        torch.manual_seed(0)
        data, net = torch.randn(64, 4), nn.Sequential(nn.Linear(4, 4))
        model = DistributedDataParallel(net) if world_size > 1 else nn.ModuleDict({"online": net})
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for batch in DataLoader(data, 8, sampler=DistributedSampler(data)):
            optimizer.zero_grad()
            (model if world_size > 1 else net)(batch).square().mean().backward()
            optimizer.step()

    comparison = compare(train, steps=2)
    assert (comparison.steps, differences(comparison)) == (2, []), str(comparison)
