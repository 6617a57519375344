"""What the tests of trials share."""

import time
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddp_notebook as dn

UNSEEDED = "r00000001"  # ranks differ, whatever an earlier test has seeded in this process


def run(target, *args, nprocs=2, timeout=60, seed=UNSEEDED, device="cpu", **options):
    return dn.trial(target, args, nprocs=nprocs, device=device, timeout=timeout, seed=seed, **options)


def values(trial):
    assert trial.ok, str(trial)
    return [rank.value for rank in trial.ranks]


def assert_healthy(trial):
    assert trial.ok, str(trial)
    assert not trial.findings, str(trial)
    assert not [note for note in trial.notes if "Error" in note], trial.notes


def only(trial, kind):
    """The trial's one finding, which must be of this kind."""
    assert [finding.kind for finding in trial.findings] == [kind], str(trial)
    return trial.findings[0]


def found_beside_its_twin(program, kind, words, **options):
    """`program(True)` has this one fault, and `program(False)` is healthy and wholly watched."""
    finding = only(run(program, True, **options), kind)
    assert words in finding.message + finding.fix, str(finding)
    assert_healthy(twin := run(program, False, **options))
    assert twin.unwatched == ()
    return finding


def sources(finding):
    return [location.source for location in finding.locations]


def replica(module=None, **options):
    """A DDP model whose layer is called `head`, and its optimizer."""
    if module is None:
        module = nn.Sequential()
        module.add_module("head", nn.Linear(4, 1))
    model = DistributedDataParallel(module, **options)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def train(steps=3):
    """Healthy DDP training."""
    model, optimizer = replica()
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()


def contents(folder="."):
    """Every path under `folder`, with a file's bytes and mode, or a link's target."""
    return {
        str(path): path.readlink() if path.is_symlink() else path.is_dir() or (path.read_bytes(), path.stat().st_mode)
        for path in Path(folder).rglob("*")
    }


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited moment never came"
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
