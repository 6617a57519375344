"""A metric that one rank alone prints, from its own share of the evaluation, is not the whole's."""

import textwrap
from pathlib import Path

import pytest
from trials import assert_healthy, only, run, sources

pytestmark = pytest.mark.usefixtures("folder")
JOB = """
import logging, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
rank, rows = dist.get_rank(), torch.arange(1600.0).sin().reshape(400, 4)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader, shared = (DataLoader(rows, 8, sampler=DistributedSampler(rows)) for _ in range(2))
def evaluate(loader):
    total = 0.0
    for batch in loader:
        total += model(batch).square().mean().item()
    return total / len(loader)
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    running = torch.zeros(())
    for batch in loader:
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        running += loss.detach()
    with torch.no_grad():
"""
COUNTS = """
right = seen = 0
for batch in shared:
    right += (model(batch) > -9).sum().item()
    seen += len(batch)
"""
FAULTY = {
    "a mean from a function": "score = evaluate(shared)\nif rank == 0:\n    print(f'{score:.3f}')",
    "a ratio of counts": f"{COUNTS}if rank == 0:\n    logging.warning('accuracy %s', right / seen)",
    "a tensor": "total = sum(model(batch).sum() for batch in shared)\nmean = total / 200\nrank or print(mean)",
    "collected outputs": (
        "outputs = []\nfor batch in shared:\n    outputs.append(model(batch))\n"
        "score = torch.cat(outputs).mean().item()\nrank or print(score)"
    ),
    "a share by range": "score = evaluate(DataLoader(rows, 8, sampler=range(rank, 400, 2)))\nrank or print(score)",
}
HEALTHY = {
    "it is reduced": "score = torch.tensor(evaluate(shared))\ndist.all_reduce(score)\nrank or print(score)",
    "the whole follows": "score = torch.tensor(evaluate(shared))\nrank or print(score)\ndist.all_reduce(score)",
    "every rank prints its own": "score = evaluate(shared)\nprint(rank, score)",
    "the rank has all the data": "if rank == 0:\n    score = evaluate(DataLoader(rows, 8))\n    print(score)",
    "it is the training's loss": "score = evaluate(shared)\nmean = running / 25\nrank or print(epoch, mean.item())",
    "it is a time and a count": f"start = time.time(){COUNTS}rank or print(len(batch), time.time() - start)",
}


def trial_of(evaluation, steps):
    Path("job.py").write_text(JOB + textwrap.indent(evaluation, " " * 8))
    return run("job.py", steps=steps)


def cases(named):
    return [
        pytest.param(each, id=name, marks=[pytest.mark.slow] * (n > 0)) for n, (name, each) in enumerate(named.items())
    ]


@pytest.mark.parametrize("steps", [3, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("evaluation", cases(FAULTY))
def test_it_is_found_at_the_line_that_prints(evaluation, steps):
    finding = only(trial_of(evaluation, steps), "unsynced-metric")
    assert (finding.severity, finding.ranks) == ("warning", (0,))
    assert sources(finding)[0] == evaluation.splitlines()[-1].strip()


@pytest.mark.parametrize("evaluation", cases(HEALTHY))
def test_other_printing_is_left_alone(evaluation):
    assert_healthy(trial_of(evaluation, 3))
