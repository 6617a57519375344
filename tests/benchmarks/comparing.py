"""Time of a comparison of 20 steps, over that of the same runs made as unwatched trials.

python tests/benchmarks/comparing.py
"""

import statistics
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ddp_notebook as dn

STEPS, ROUNDS = 20, 7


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
    result = run(train, args, device="cpu", steps=STEPS, **options)
    assert (result.ok, result.steps) == (True, STEPS), result
    return time.perf_counter() - start


def report(layers, dropout):
    ratios, baselines = [], []
    for _ in range(ROUNDS):
        baselines.append(sum(seconds(dn.trial, layers, dropout, nprocs=ranks, watch=False) for ranks in (1, 2)))
        ratios.append(seconds(dn.compare, layers, dropout) / baselines[-1])
    low, middle, high = statistics.quantiles(ratios)
    print(f"{layers} layers, dropout {dropout}: one process and two ranks take {statistics.median(baselines):.2f} s")
    print(f"  compared: {middle:.2f} (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    dn.trial(train, (1, 0.0), device="cpu", steps=1)
    report(4, 0.0)
    report(4, 0.1)
