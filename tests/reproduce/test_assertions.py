"""The reproduction of each silent fault raises, and passes once the fault is mended."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from manual import ENTRIES, OPTIONS, PREAMBLE, example
from trials import run

import ddp_notebook
from ddp_notebook._reproduce import assertions, excerpts

pytestmark = pytest.mark.slow
SILENT = [kind for kind in ENTRIES if assertions.name_for(kind)]


def replayed(result, mend=None):
    """What the last cell raises, or nothing. The file `example.py` may be replaced first."""
    notebook = nbformat.read(ddp_notebook.reproduce(result, "bug", overwrite=True), as_version=4)
    if mend:
        Path("bug/example.py").write_text(mend)
    last = subprocess.run([sys.executable, "-c", notebook.cells[-1].source], cwd="bug", capture_output=True, text=True)
    return last.stdout + last.stderr * bool(last.returncode), last.returncode


@pytest.mark.parametrize("kind", SILENT)
def test_fault_raises_under_plain_torch(kind, folder, monkeypatch):
    Path("example.py").write_text(example(kind, "-"))
    ddp_notebook.reproduce(run("example.py", **OPTIONS.get(kind, {})), "bug")
    assert "ddp_notebook" not in "".join(path.read_text() for path in Path("bug").glob("*.py"))
    monkeypatch.chdir("bug")
    again = run("repro_ranks.py", watch=False)  # which starts sooner than torchrun
    assert f"AssertionError: {kind}" in again.findings[0].message, str(again)


@pytest.mark.parametrize("kind", SILENT)
def test_assertion_is_silent_once_the_fault_is_mended(kind, folder):
    Path("example.py").write_text(
        example(kind, "+").replace(
            "\nrank = ", f"\nimport assertion\ncheck = assertion.{assertions.name_for(kind)}()\nrank = ", 1
        )
        + "\ncheck()\n"
    )
    Path("assertion.py").write_text(excerpts.checks([assertions.name_for(kind)]))
    trial = run("example.py", watch=False)
    assert trial.ok, str(trial)


GATHERING = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    scores, everyones = model(torch.rand(2, 1)).view(-1), torch.ones(4)
    mine = scores.sigmoid()
    with torch.no_grad():
        dist.{call}
    optimizer.zero_grad()
    (scores * everyones.mean()).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "call",
    [
        "all_gather_into_tensor(everyones, mine)",
        "all_gather_single(everyones, mine)",
        "gather(mine, None if dist.get_rank() else list(everyones.chunk(2)))",
    ],
)
def test_a_lost_gradient_is_found_and_met_again_under_each_name_of_a_gather(call, folder):
    if not hasattr(torch.distributed, call.partition("(")[0]):
        pytest.skip("this torch has no such call")
    Path("example.py").write_text(GATHERING.format(call=call))
    trial = run("example.py")
    assert ([each.kind for each in trial.findings], trial.unwatched) == (["lost-gradient"], ())
    assert "AssertionError: lost-gradient" in replayed(trial)[0]


DRAWS = """\
import random, numpy, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    print(f"drew {random.random()} {numpy.random.rand()} {torch.rand(1).item()}\\n", end="", flush=True)
    model(torch.ones(1)).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("seed", [7, None])
def test_seed_and_steps_are_those_of_the_trial(seed, folder):
    Path("example.py").write_text(DRAWS)
    trial = run("example.py", steps=2, steps_only=True, seed=seed)
    said, code = replayed(trial)
    drawn = sorted(re.findall(r"drew [\d. e-]+", "".join(rank.log for rank in trial.ranks)))
    assert (code, len(drawn)) == (0, 4)
    assert sorted(re.findall(r"drew [\d. e-]+", said)) == drawn


LONG_EPOCHS = """\
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, model = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.1), torch.rand(200_002, 1)
loader = torch.utils.data.DataLoader(rows, 4, sampler=torch.utils.data.DistributedSampler(rows))
for epoch in range(1000):
    {each_epoch}
    for batch in loader:
        optimizer.zero_grad()
        model(batch).{reduced}.backward()
        optimizer.step()
        time.sleep(0.05)
    {afterwards}
"""


@pytest.mark.parametrize(
    ("change", "raised"),
    [
        ({"reduced": "view(4).sum()"}, "is invalid for input of size 1"),
        ({"afterwards": "torch.save(model.module.state_dict(), 'last.pt')"}, "AssertionError: file-race"),
        ({"each_epoch": "pass"}, "AssertionError: stale-shuffle"),
        ({"afterwards": "rank or torch.save({}, 'missing/last.pt')"}, "missing does not exist"),
    ],
)
def test_what_a_smoke_test_met_after_a_long_epoch_is_met_again(change, raised, folder):
    healthy = {"each_epoch": "loader.sampler.set_epoch(epoch)", "reduced": "sum()", "afterwards": "pass"}
    Path("example.py").write_text(LONG_EPOCHS.format(**healthy | change))
    said, code = replayed(run("example.py", steps=2))
    assert code
    assert raised in said


def test_comparison_runs_the_ranks_and_then_one_process(folder):
    loop = "model = DDP(net)\nfor batch in loader:\n    step(model(batch){})\n"
    Path("example.py").write_text(PREAMBLE + loop.format(" / dist.get_world_size()"))
    comparison = ddp_notebook.compare("example.py", steps=3)
    said, code = replayed(comparison)
    assert code
    assert re.search(r"AssertionError: \w+-difference: the runs' gradients differ", said), said[-3000:]
    Path("bug/example.py").unlink()
    assert replayed(comparison, mend=PREAMBLE + loop.format(""))[1] == 0
