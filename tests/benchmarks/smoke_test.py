"""A smoke test that lives through the epoch's end, against one that stops at its last step, by the data set's length.

python tests/benchmarks/smoke_test.py [FOLDER]

With the FOLDER of another release, that one's smoke test is the baseline. Otherwise it is steps_only=True.
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

ROUNDS, STEPS = 3, 3
SAMPLES = (10_000, 1_000_000, 10_000_000)


class Rows:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.full((256,), index % 997 / 997)


def train(samples, width):
    """It neither evaluates nor saves, which would be the user's own time."""
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(256, width), nn.Linear(width, width)))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(rows := Rows(samples), 64, sampler=DistributedSampler(rows))
    for epoch in range(100):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()


def serve(options):
    """Times a trial for each line of its input, so that the two sides take turns."""
    import ddp_notebook as dn

    for line in sys.stdin:
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            trial = dn.trial(train, json.loads(line), steps=STEPS, nprocs=2, device="cpu", **options)
        assert (trial.ok, trial.steps) == (True, STEPS), trial
        print(time.perf_counter() - start, flush=True)


def start(folder, options, path=None):
    variables = os.environ | ({"PYTHONPATH": os.path.abspath(path)} if path else {})
    command = [sys.executable, os.path.abspath(__file__), "--serve", json.dumps(options)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables, cwd=folder
    )


def seconds(server, *arguments):
    print(json.dumps(arguments), file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main(release=None):
    with (
        tempfile.TemporaryDirectory() as folder,
        start(folder, {} if release else {"steps_only": True}, release) as baseline,
        start(folder, {}) as whole_life,
    ):
        for server in (baseline, whole_life):
            seconds(server, 1000, 8)
        print(f"{'samples':>12} {'width':>6} {'baseline':>9} {'whole life':>11} {'ratio':>6}")
        for samples, width in (*((samples, 8) for samples in SAMPLES), (SAMPLES[0], 3072)):
            rounds = [[seconds(server, samples, width) for server in (baseline, whole_life)] for _ in range(ROUNDS)]
            before, now = map(statistics.median, zip(*rounds, strict=True))
            print(f"{samples:>12,} {width:>6} {before:>7.2f} s {now:>9.2f} s {now / before:>6.2f}")


if __name__ == "__main__":
    serve(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--serve"] else main(*sys.argv[1:])
