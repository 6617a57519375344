"""Time of a watched training step over that of an unwatched one, on two ranks.

python tests/benchmarks/watching.py
"""

import contextlib
import io
import itertools
import statistics
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ddp_notebook as dn

ROUNDS = 16
WARM_UP = 18  # DDP settles its buckets, and the data probe reads the first 16 batches of a pass


def train(width, layers, rows, steps):
    """Returns the median time of a step, after `WARM_UP` steps."""
    module = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())))
    model = nn.parallel.DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    data = torch.randn(2 * rows * (steps + WARM_UP), width)
    ends = []
    for batch in DataLoader(data, rows, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(ends[WARM_UP - 1 :]))


def seconds(shape, watch):
    with contextlib.redirect_stdout(io.StringIO()):
        trial = dn.trial(train, shape, nprocs=2, device="cpu", watch=watch)
    assert trial.ok, trial
    return trial.ranks[0].value


def shape_of_100_ms():
    rows = 256
    for _ in range(3):
        rows = max(round(rows * 0.1 / seconds((512, 6, rows, 10), watch=False)), 1)
    return 512, 6, rows, 30


def pair(shape, number):
    """Each kind goes first in turn, so that a drift in the machine's speed favours neither."""
    times = {watch: seconds(shape, watch) for watch in ((False, True) if number % 2 else (True, False))}
    return times[False], times[True]


if __name__ == "__main__":
    for shape in (shape_of_100_ms(), (16, 1, 4, 200)):
        pairs = [pair(shape, number) for number in range(ROUNDS)]
        low, middle, high = statistics.quantiles([watched / plain for plain, watched in pairs])
        step = 1000 * statistics.median(plain for plain, _ in pairs)
        print(f"a step of {step:5.1f} ms takes {middle:.3f} times as long when watched ({low:.2f} to {high:.2f})")
