"""Time of a DDP step on pretend GPUs over that of the same step on the CPU.

python tests/benchmarks/pretending.py

The trials alternate, and each ratio has the mean of the CPU trials on either side of it as its baseline.
"""

import contextlib
import io
import statistics
import time

import torch
from torch import nn

import ddp_notebook as dn

ROUNDS = 9


def train(device, layers, width, rows):
    """Returns the median step."""
    blocks = (nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True) for _ in range(layers))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks).to(device))
    optimizer, seconds = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for _ in range(20):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(torch.randn(rows, 32, width).to(device)).square().mean().backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def step(device, *shape):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        trial = dn.trial(train, ("cuda" if device == "pretend" else "cpu", *shape), device=device)
    assert trial.ok, trial
    return trial.ranks[0].value


def report(layers, width):
    rows = 8
    for _ in range(3):
        rows = max(round(rows * 0.1 / step("cpu", layers, width, rows)), 1)
    plain, ratios = [step("cpu", layers, width, rows)], []
    for _ in range(ROUNDS):
        pretend = step("pretend", layers, width, rows)
        plain.append(step("cpu", layers, width, rows))
        ratios.append(pretend / statistics.mean(plain[-2:]))
    low, middle, high = statistics.quantiles(ratios)
    print(f"{layers} layers, {1000 * statistics.median(plain):.0f} ms: {middle:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    report(2, 256)
    report(12, 64)
