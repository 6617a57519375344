"""Time of a watched training step over that of an unwatched one, on two ranks.

python tests/benchmarks/watching.py
"""

import contextlib
import io
import statistics
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ddp_notebook as dn

ROUNDS = 7


def train(width, layers, rows, steps):
    """Returns the mean time of a step, after DDP has settled its buckets."""
    module = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())))
    model = nn.parallel.DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    data = torch.randn(2 * rows * (steps + 3), width)
    ends = []
    for batch in DataLoader(data, rows, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return (ends[-1] - ends[2]) / steps


def seconds(shape, watch):
    with contextlib.redirect_stdout(io.StringIO()):
        trial = dn.trial(train, shape, nprocs=2, device="cpu", watch=watch)
    assert trial.ok, trial
    return trial.ranks[0].value


if __name__ == "__main__":
    for shape in ((512, 12, 384, 30), (64, 4, 16, 1000)):
        pairs = [(seconds(shape, False), seconds(shape, True)) for _ in range(ROUNDS)]
        ratios = sorted(watched / plain for plain, watched in pairs)
        print(
            f"a step of {1000 * statistics.median(plain for plain, _ in pairs):5.1f} ms takes "
            f"{statistics.median(ratios):.3f} times as long when watched ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
