"""A run that is resumed by its own code, held against the unbroken one."""

import gzip
import os
import random
import shutil
import threading
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from trials import UNSEEDED, contents

import ddp_notebook as dn
from ddp_notebook._api import flags
from ddp_notebook._magics import comparisons, line


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compare(target, args=(), **options):
    before, options = contents(), {"resume_at": 2, "steps": 8, "seed": UNSEEDED} | options
    comparison = dn.compare(target, args, nprocs=2, device="cpu", timeout=180, **options)
    assert contents() == before
    return comparison


def told(comparison):
    return [(finding.severity, finding.message.partition("\n")[2]) for finding in comparison.findings]


def by_rename(state):
    torch.save(state, "last.tmp")
    os.replace("last.tmp", "last.pt")


def compressed(state):
    with gzip.open("last.pt", "wb") as file:
        torch.save(state, file)


def in_the_background(state):
    torch.save(state, "staged")
    data = Path("staged").read_bytes()
    os.remove("staged")
    threading.Thread(target=lambda: (time.sleep(0.3), Path("last.pt").write_bytes(data))).start()


def in_new_folders(state):
    for old in Path().glob("epoch-*"):
        shutil.rmtree(old)
    os.mkdir(folder := f"epoch-{state['epoch']}")
    torch.save(state, f"{folder}/state.pt")
    Path("last.pt").unlink(missing_ok=True)
    os.symlink(f"{folder}/state.pt", "last.pt")


def loop(rank, forgotten="", save=by_rename, resume=True, epochs=4):
    torch.manual_seed(0)
    data, net = torch.randn(32, 4), nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model, optimizer = DistributedDataParallel(net), torch.optim.Adam(net.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30 if forgotten == "slow schedule" else 6, 0.5)
    scaler, first = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3), 0
    parts = {"weights": net, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    torch.manual_seed(1 + rank)
    if resume and os.path.exists("last.pt"):
        with (gzip.open if save.__name__ == "compressed" else open)("last.pt", "rb") as file:
            saved = torch.load(file)
        for name in parts.keys() - forgotten.split():
            parts[name].load_state_dict(saved[name])
        first = saved["epoch"] + (forgotten != "place")
        if forgotten != "random":
            torch.set_rng_state(saved["random"][0 if forgotten == "own random" else rank % 2])
    for epoch in range(first, epochs):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            scaler.scale(model(batch).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            with open(f"log-{rank}.txt", "a") as log:
                print(epoch, schedule.get_last_lr(), file=log)
        dist.all_gather_object(states := [None] * dist.get_world_size(), torch.get_rng_state())
        if rank == 0:
            save({name: part.state_dict() for name, part in parts.items()} | {"epoch": epoch, "random": states})


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("save", [by_rename, slow(compressed), slow(in_the_background), slow(in_new_folders)])
def test_a_loop_is_resumed_from_its_next_save_however_that_is_written(save):
    comparison = compare(loop, ("", save))
    assert (comparison.steps, comparison.findings) == (4, ()), str(comparison)
    assert "resumed after step 4" in comparison.summary


@pytest.mark.parametrize(
    ("forgotten", "severity", "named"),
    [
        slow("weights", "error", "the weights."),
        ("optimizer", "error", "the optimizer."),
        slow("schedule", "error", "the schedule."),
        slow("slow schedule", "warning", "the schedule."),
        slow("scaler", "warning", "the scaler."),
        slow("place", "error", "the place in the data."),
        slow("random", "warning", "the random state."),
        ("own random", "error", "the random state of rank 1. All ranks restore one random state"),
    ],
)
def test_what_the_checkpoint_did_not_bring_back_is_named_and_nothing_else(forgotten, severity, named):
    ((found, message),) = told(compare(loop, (forgotten,)))
    assert (found, message.startswith(f"The checkpoint of step 4 did not bring back {named}")) == (severity, True), (
        message
    )


@pytest.mark.slow
def test_an_epoch_that_is_trained_twice_is_found_where_it_moves_no_number():
    def repeats(rank):
        torch.manual_seed(0)
        data, model = torch.randn(16, 4), DistributedDataParallel(nn.Linear(4, 1))
        loader, optimizer = DataLoader(data, 4, sampler=DistributedSampler(data)), torch.optim.SGD(model.parameters())
        for epoch in range(torch.load("last.pt")[0] if os.path.exists("last.pt") else 0, 4):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                (0 * model(batch)).sum().backward()
                optimizer.step()
            if rank == 0:
                torch.save((epoch, model.state_dict()), "last.pt")

    ((severity, message),) = told(compare(repeats, steps=4))
    assert (severity, "In step 3, rank 0 trains again on the batch of step 1." in message) == ("error", True)


@pytest.mark.slow
def test_an_expert_that_only_rank_0_saves_is_named_with_its_rank():
    def experts(rank):
        torch.manual_seed(rank)
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1, bias=False))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["1.weight"])
        model, optimizer = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 0.1)
        if os.path.exists("last.pt"):
            net.load_state_dict(torch.load("last.pt"))
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.ones(2, 4) + rank).square().mean().backward()
            optimizer.step()
            if rank == 0:
                torch.save(net.state_dict(), "last.pt")

    assert ("error", "The checkpoint of step 2 did not bring back the weights of rank 1.") in told(
        compare(experts, steps=4)
    )


@pytest.mark.slow
def test_an_older_checkpoint_and_an_unseeded_split_are_warned_of():
    def numbered(rank, splits):
        data = torch.arange(64.0).view(16, 4) / 64
        if splits:
            data = data[torch.tensor(random.sample(range(16), 8))]
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if found := sorted(Path().glob("*.pt")):
            model.load_state_dict(torch.load(found[-1]))
        for step in range(1, 14):
            optimizer.zero_grad()
            model(next(iter(DataLoader(data[rank::2], 4)))).square().mean().backward()
            optimizer.step()
            if rank == 0:
                torch.save(model.state_dict(), f"{step}.pt")

    (older,) = compare(numbered, (False,), resume_at=10, steps=12).findings
    assert "from step 9, though 10.pt" in older.message
    random.seed()
    torch.seed()
    split = compare(numbered, (True,), steps=4, seed=None)
    assert ("warning", "The checkpoint of step 2 did not bring back the random state.") in told(split), str(split)


def test_a_real_checkpoint_where_the_loop_looks_is_unharmed():
    assert dn.trial(loop, kwargs={"epochs": 1}, nprocs=2, device="cpu").ok
    comparison = compare(loop, ("", in_new_folders))
    assert (comparison.steps, comparison.findings) == (4, ()), str(comparison)
    (finished,) = compare(lambda rank: loop(rank, epochs=1)).findings
    assert (finished.kind, "empty folder" in finished.fix) == ("undecided", True)


def test_a_loop_that_never_saves_is_undecided():
    (finding,) = compare(loop, ("", lambda state: None)).findings
    assert (finding.kind, "saved no checkpoint" in finding.message) == ("undecided", True)


def test_a_loop_that_does_not_load_is_undecided_until_it_is_told_to():
    options = {"kwargs": {"resume": False}}
    (finding,) = compare(loop, **options).findings
    assert (finding.kind, "last.pt" in finding.message, "resume_args" in finding.fix) == ("undecided", True, True)
    assert compare(loop, **options, resume_args={"resume": True}).steps == 4


@pytest.mark.slow
def test_on_another_number_of_ranks_only_loading_is_judged():
    healthy = compare(loop, resume_nprocs=1)
    assert (healthy.ok, healthy.steps, healthy.trials["resumed"].steps) == (True, 0, 4), str(healthy)
    assert told(compare(loop, ("optimizer",), resume_nprocs=1)) == [
        ("error", "The checkpoint of step 4 did not bring back the optimizer.")
    ]


def plain(way, is_faulty):
    torch.manual_seed(0)
    data, net = torch.randn(8, 4).chunk(dist.get_world_size())[dist.get_rank()], nn.Linear(4, 4)
    if way == "accelerate":
        import accelerate

        accelerator = accelerate.Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters()))
        if os.path.exists("saved"):
            accelerator.load_state("saved")
            optimizer.state.clear() if is_faulty else None
    elif way == "safetensors":
        model, optimizer = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 0.1, 0.9 * is_faulty)
        if os.path.exists("saved"):
            net.load_state_dict(safetensors.torch.load_file("saved"))
    else:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(net)
        optimizer = torch.optim.Adam(model.parameters())
        if os.path.exists("saved"):
            dcp.load(state := dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id="saved")
            set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
            optimizer.state.clear() if is_faulty else None
    for step in range(1, 9):
        optimizer.zero_grad()
        model(data).square().mean().backward()
        optimizer.step()
        if step % 3 == 0 and way == "accelerate":
            accelerator.save_state("saved")
        elif step % 3 == 0 and way == "dcp":
            dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id="saved")
        elif step % 3 == 0 and dist.get_rank() == 0:
            safetensors.torch.save_file(net.state_dict(), "saved")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["safetensors", "dcp", "accelerate"])
def test_the_checkpoints_of_libraries_are_caught(way):
    healthy = compare(plain, (way, False), steps=6)
    assert (healthy.steps, healthy.findings) == (3, ()), str(healthy)
    faulty = compare(plain, (way, True), steps=6)
    assert ("error", "The checkpoint of step 3 did not bring back the optimizer.") in told(faulty), str(faulty)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"resume_at": 4, "steps": 4}, "below steps"),
        ({"resume_nprocs": 4}, "Give resume_at"),
        ({"resume_at": 1, "resume_nprocs": 0}, "number of ranks"),
        ({"resume_at": 1, "resume_args": "--resume"}, "resume_args="),
        ({"resume_at": 1, "resume_args": {"resumes": True}}, "resumes"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_runs(options, words):
    with pytest.raises(ValueError, match=words):
        dn.compare(loop, **options)


def test_the_flag_takes_a_scripts_flag_or_a_functions_keywords():
    parser, scope = flags.for_compare(flags.Parser("%ddp_compare", "")), line.Scope({"path": "last.pt"})
    parsed = line.parse(parser, "--resume-args --resume --resume-nprocs 4 train.py", scope, scripts=True)
    assert parsed == ({"resume_args": "--resume", "resume_nprocs": 4}, "train.py")
    assert comparisons._arguments("start=path", scope) == {"start": "last.pt"}
