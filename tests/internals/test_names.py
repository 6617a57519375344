"""Any release of torch may take a private name away. That must never fail a healthy program, or pass unsaid."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from trials import assert_healthy, run

from ddp_notebook._internals import names
from ddp_notebook._internals.operators import collectives
from ddp_notebook._internals.torch_distributed import C10D_OPERATORS

# Every process that is forked after the package was imported loses the name that a file holds, and notes any use of it.
TAKES_A_NAME = """
import os, sys

def take():
    if (names := sys.modules.get("ddp_notebook._internals.names")) and os.path.exists({taken!r}):
        for name in names.every():
            if repr(name) == open({taken!r}).read():
                name.dotted, name.attribute = f"{{name.dotted}}_gone", f"{{name.attribute}}_gone"
                vars(name).pop("value", None)
        if operators := sys.modules.get("ddp_notebook._internals.operators"):
            operators.collectives.cache_clear()

os.register_at_fork(after_in_child=take)
"""
TRIES_EACH = """
import pathlib, sys, torch, ddp_notebook as dn
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from ddp_notebook._internals import names

def train(device, is_sharded):
    torch.manual_seed(0)
    rows, net = torch.randn(24, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).to(device)
    if is_sharded:
        from torch.distributed.fsdp import fully_shard
    model = fully_shard(net) if is_sharded else nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(rows, 4, sampler=DistributedSampler(rows)):
        optimizer.zero_grad()
        (loss := model(batch.to(device)).square().mean()).backward()
        optimizer.step()
    torch.distributed.all_reduce(total := loss.detach())
    return total.item()

def trial(pretends, is_sharded):
    place, device = ("cuda", "pretend") if pretends else ("cpu", "cpu")
    return dn.trial(train, (place, is_sharded), device=device, timeout=120)

expected = {kind: trial(False, kind).ranks[0].value for kind in (False, True)[: 1 + (torch.__version__ >= "2.7")]}
for name in names.every():
    is_sharded = name.module.startswith(("torch.distributed.fsdp", "torch.distributed.tensor"))
    pretends = name.serves == names.PRETENDING
    if not name.module.startswith("torch") or is_sharded not in expected:
        continue
    pathlib.Path(sys.argv[1]).write_text(repr(name))
    result = trial(pretends, is_sharded)
    is_our_limit = pretends and {finding.kind for finding in result.findings} == {"undecided"}
    is_healthy = result.ok and not result.findings and abs(result.ranks[0].value - expected[is_sharded]) < 1e-5
    if not (is_our_limit or is_healthy):
        print("WITHOUT", name, result, file=sys.stderr)
    if any(f"{name}_gone" in note for note in result.unwatched):
        print(name)
"""


@pytest.mark.parametrize("name", [name for name in names.every() if not name.optional], ids=repr)
def test_the_name_is_there_and_says_what_it_serves(name):
    pytest.importorskip(name.module.partition(".")[0])
    if name is names.AUTORELOADER:
        pytest.importorskip(name.module)  # IPython 7's does not import from Python 3.12 on
    assert name.serves
    assert name.owner is not None if name.on_instances else name.is_there


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_healthy_trial_is_healthy_without_each_name_in_turn(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(TAKES_A_NAME.format(taken=str(taken := tmp_path / "taken")))
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", TRIES_EACH, taken]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("WITHOUT")) == (0, 0), done.stderr
    needed = [names.RUN_BACKWARD, names.GRAPH_TASK_ID, names.MODULE_CALL, names.NEXT_INDICES, names.NEW_GROUP]
    needed += [names.KEYS_AFTER, names.ALL_OPERATORS, names.DDP_BEFORE_FORWARD, names.DDP_END_JOIN]
    assert set(map(repr, needed)) <= set(done.stdout.split())


def test_every_collective_of_this_torch_is_known():
    assert len(collectives()) >= 20
    assert set(collectives()) <= set(C10D_OPERATORS)


def test_an_operator_that_is_not_known_is_unwatched_and_no_fault():
    def job():
        from ddp_notebook import _probes

        del sys.modules["ddp_notebook._internals.torch_distributed"].C10D_OPERATORS["allreduce_"]
        _probes.start()
        weight = torch.ones(2, requires_grad=True)
        weight.sum().backward()
        dist.all_reduce(weight.grad)
        torch.optim.SGD([weight], lr=0.1).step()

    trial = run(job, watch=False)
    assert_healthy(trial)
    assert any("c10d::allreduce_" in note for note in trial.unwatched)
