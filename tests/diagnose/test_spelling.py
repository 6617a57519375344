"""A verdict follows from what a program does. Each is tried as it is written, and rewritten in several ways."""

import ast
import builtins
import textwrap
from pathlib import Path

import pytest
from trials import run

OPENING = """
import os, random, time, numpy, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
data, net = torch.randn(64, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
loader = DataLoader(data, 8, sampler=DistributedSampler(data))
model, optimizer = DDP(net), torch.optim.SGD(net.parameters(), lr=0.1)
def step(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
def gathered(rows):
    parts = [torch.empty_like(rows) for _ in range(2)]
    dist.all_gather(parts, rows)
    return parts
"""
STREAM = """
class Rows(IterableDataset):
    order = torch.tensor([2, 0, 3, 1])
    def __iter__(self):
        rows = list(data[rank::2])
        {}
        return iter(rows)
stream = DataLoader(Rows(), 8, num_workers={})
for epoch in range(2):
    for batch in stream:
        step(model(batch).square().mean())"""
VALIDATES = """
for batch in loader:
    step(model(batch).square().mean())
def evaluate():
    total = 0.0
    with torch.no_grad():
        for batch in loader:
            total += net(batch).square().mean().item() * len(batch)
    return total / len(loader.sampler)
score, best, limit = evaluate(), 100.0, 0.5
elapsed = time.process_time()
verdict = {}
if rank == 0 and verdict:
    torch.save(net.state_dict(), "kept.pt")"""
WRITES = """
if rank == 0:
    torch.save(1, "shared.pt")
    open("ready", "w").close()
{}
torch.load("shared.pt")
dist.barrier()"""
LOCKED = """
while True:
    try:
        {}
        break
    except FileExistsError:
        time.sleep(0.01)
torch.save(rank, "shared.pt")
{}
dist.barrier()"""
CONTRASTS = """
for batch in loader:
    left, right = model(batch).chunk(2)
    keys = gathered(right)
    {}
    step(F.cross_entropy(left @ torch.cat(keys).T, torch.arange(4) + 4 * rank) + right.square().mean())"""
SAME_BATCHES = """
for batch in DataLoader(data, 8):
    output = model(batch)
    everyones = torch.cat(gathered(output.detach()))
    accuracy = everyones.argmax(1).float().mean().item()
    step(output.square().mean() {})"""
NOISY = """
class Noisy(nn.Module):
    def forward(self, rows):
        return rows {}
noisy = Noisy()
for batch in loader:
    step(model(noisy(batch)).square().mean())"""

PROGRAMS = {
    "a stream shuffles alike": ("stale-shuffle", STREAM.format("random.Random(0).shuffle(rows)", 0)),
    "NumPy does in a worker": ("stale-shuffle", STREAM.format("numpy.random.default_rng(0).shuffle(rows)", 1)),
    "the older NumPy does": ("stale-shuffle", STREAM.format("numpy.random.RandomState(0).shuffle(rows)", 0)),
    "a stream orders its columns": (None, STREAM.format("rows = [row[self.order] for row in rows]", 0)),
    "a shard's score decides": ("unsynced-metric", VALIDATES.format("score < best")),
    "the time decides": (None, VALIDATES.format("elapsed > limit")),
    "all ranks save": ("file-race", 'torch.save(1, "shared.pt")\ndist.barrier()'),
    "a rank waits for a marker": (None, WRITES.format('while not os.path.exists("ready"): time.sleep(0.01)')),
    "a folder is a lock": (None, LOCKED.format('os.mkdir("turn")', 'os.rmdir("turn")')),
    "a file is a lock": (None, LOCKED.format('open("turn", "x").close()', 'os.remove("turn")')),
    "keys have no gradient": ("lost-gradient", CONTRASTS.format("pass")),
    "the own key is put back": (None, CONTRASTS.format("keys[rank] = right")),
    "only a metric is gathered": ("duplicate-data", SAME_BATCHES.format("")),
    "the gather feeds the loss": (None, SAME_BATCHES.format("* everyones.std()")),
    "a layer adds the same noise": ("same-randomness", NOISY.format("+ torch.randn_like(rows)")),
    "a layer drops by hand": (None, NOISY.format("* (torch.rand_like(rows) > 0.1)")),
}
MISLEADING = [
    "permutation",
    "shuffle",
    "best_loss",
    "is_best",
    "save",
    "dropout",
    "epoch_lock",
    "reset",
    "init",
    "exists",
]


def renamed(text):
    """Every name that the program binds, and its classes' attributes."""
    tree = ast.parse(text)
    bound = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.name for node in tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    bound |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    bound -= set(vars(builtins))
    new = {
        name: f"{MISLEADING[n % len(MISLEADING)]}{'_' * (n // len(MISLEADING))}" for n, name in enumerate(sorted(bound))
    }
    for node in ast.walk(tree):
        for field in ("id", "arg", "name") if not isinstance(node, (ast.keyword, ast.alias)) else ():
            if getattr(node, field, None) in new and (node in tree.body or field != "name"):
                setattr(node, field, new[getattr(node, field)])
        if isinstance(node, ast.Attribute) and node.attr == "order":
            node.attr = new["order"]
    return ast.unparse(tree)


def with_dead_code(text):
    return f"def unused(rows):\n    while not os.path.exists('run'):\n        random.shuffle(rows)\n{text}"


def in_a_function(text):
    return f"def main():\n{textwrap.indent(text, '    ')}\nmain()\n"


def laid_out_anew(text):
    return ast.unparse(ast.parse(text)).replace("(", "(\n").replace("(\n)", "()")


def in_every_way(text):
    return laid_out_anew(in_a_function(with_dead_code(renamed(text))))


REWRITES = [str, in_every_way]
REWRITES += [
    pytest.param(each, marks=pytest.mark.slow) for each in (renamed, with_dead_code, in_a_function, laid_out_anew)
]


@pytest.mark.parametrize("rewrite", REWRITES, ids=lambda rewrite: rewrite.__name__)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_verdict_is_the_same_however_the_program_is_spelled(name, rewrite, folder):
    kind, body = PROGRAMS[name]
    Path("train.py").write_text(rewrite(OPENING + body))
    trial = run("train.py")
    assert (trial.outcome, [finding.kind for finding in trial.findings]) == ("finished", [kind] * bool(kind)), str(
        trial
    )
    assert not trial.unwatched
