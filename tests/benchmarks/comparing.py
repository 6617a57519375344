"""Time of a comparison of 20 steps, over that of the same runs made as unwatched trials.

python tests/benchmarks/comparing.py [ROUNDS [DROPOUT...]]
"""

import contextlib
import io
import statistics
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ddp_notebook as dn

STEPS = 20
ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 5


def train(world_size, layers, dropout):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    data = torch.randn(16 * STEPS, 64, 128)
    for batch in DataLoader(data, 16 // world_size, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        (model(batch) - batch.flip(1)).square().mean().backward()
        optimizer.step()


def seconds(run, *args, **options):
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        result = run(train, args, device="cpu", steps=STEPS, **options)
    assert (result.ok, result.steps) == (True, STEPS), result
    return time.perf_counter() - start


def report(layers, dropout):
    """A comparison runs one device, DP, DDP and one process. With dropout it runs DDP again, as written."""
    runs = [{"strategy": "single"}, {"strategy": "dp"}, {"nprocs": 2}, {"nprocs": 1}] + [{"nprocs": 2}] * bool(dropout)
    rounds = []
    for _ in range(ROUNDS):
        plain = [seconds(dn.trial, layers, dropout, watch=False, steps_only=True, **options) for options in runs]
        rounds.append((seconds(dn.compare, layers, dropout), sum(plain), sum(plain[2:4])))
    print(f"{layers} layers, dropout {dropout}: a comparison takes {statistics.median(r[0] for r in rounds):.2f} s")
    for index, baseline in ((1, "all of its runs"), (2, "two ranks and one process")):
        low, middle, high = statistics.quantiles(each[0] / each[index] for each in rounds)
        print(f"  over {baseline}: {middle:.2f} (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    dn.trial(train, (1, 0.0), device="cpu", steps=1)
    for dropout in map(float, sys.argv[2:] or (0.0, 0.1)):
        report(4, dropout)
