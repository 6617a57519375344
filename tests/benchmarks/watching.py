"""Time of a watched training step over that of an unwatched one, in a real kernel that draws the widget.

python tests/benchmarks/watching.py

A shared machine's speed drifts by more than the probes cost. So the trials run together and take turns: all but one are
frozen, each with its kernel, and each is timed by a clock that runs only in its own turns. There are two unwatched
trials: their mean is the baseline, and their ratio shows the noise that is left.
"""

import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from live_kernel import Kernel

ROUNDS = 4
TURN = 0.25  # seconds
PROGRAM = '''
import time, torch, ddp_notebook as dn
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

WARM_UP = 18  # DDP settles its buckets, and the probes look closely at the first 16 steps

def train(width, layers, rows, steps, is_sharded=False):
    """Returns when the warm-up ended, and then when each step did."""
    torch.manual_seed(0)
    module = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())))
    for layer in module[::2]:
        nn.init.eye_(layer.weight)  # or a deep model's gradients shrink to subnormal numbers, which are slow
    if is_sharded:
        for layer in module[::2]:
            fully_shard(layer)
    model = fully_shard(module) if is_sharded else nn.parallel.DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    data = torch.randn(2 * rows * (steps + WARM_UP), width)
    ends = []
    for batch in DataLoader(data, rows, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        ends.append(time.monotonic())
    return ends[WARM_UP - 1 :]

dn.trial(train, (4, 1, 1, 1), device="cpu")
'''


class Shape(NamedTuple):
    width: int
    layers: int
    rows: int
    steps: int
    is_sharded: bool = False


class Contender:
    def __init__(self, kernel):
        self._kernel, self._frozen = kernel, []
        kernel.run(PROGRAM)

    def start(self, shape, watch):
        self.cell = self._kernel.start(f"trial = dn.trial(train, {tuple(shape)}, device='cpu', watch={watch})")
        self._turns = []

    def freeze(self):
        root = psutil.Process(self._kernel.pid)
        self._frozen = [root, *root.children(recursive=True)]
        self._to_each(psutil.Process.suspend)

    def thaw(self):
        self._to_each(psutil.Process.resume)

    def _to_each(self, action):
        for process in self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)

    def take_turn(self):
        start = time.monotonic()
        self.thaw()
        time.sleep(TURN)
        self.freeze()
        self._turns.append((start, time.monotonic()))
        self.cell.catch_up()

    def mean_step(self):
        assert self._kernel.value("trial.ok"), self.cell.text
        first, *rest = self._kernel.value("trial.ranks[0].value")
        return sum(max(min(end, rest[-1]) - max(start, first), 0) for start, end in self._turns) / len(rest)


def in_turns(contenders, shape, watched):
    try:
        for contender, watch in zip(contenders, watched, strict=True):
            contender.freeze()
            contender.start(shape, watch)
        while running := [contender for contender in contenders if not contender.cell.done]:
            for contender in running:
                contender.take_turn()
    finally:
        for contender in contenders:
            contender.thaw()
    return [contender.mean_step() for contender in contenders]


def sized(contender, shape, seconds):
    """With as many rows in a batch as make an unwatched step take that long."""
    for _ in range(4):
        (step,) = in_turns([contender], shape, [False])
        shape = shape._replace(rows=max(round(shape.rows * seconds / step), 1))
    return shape


def spread(ratios):
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.3f} (quartiles {low:.3f} and {high:.3f})"


def report(contenders, shape):
    orders = itertools.islice(itertools.cycle(itertools.permutations(contenders)), ROUNDS)
    rounds = [in_turns(order, shape, [False, True, False]) for order in orders]
    print(f"{shape}: an unwatched step takes {1000 * statistics.median(plain for plain, _, _ in rounds):.1f} ms")
    print("  watched:", spread([2 * watched / (plain + again) for plain, watched, again in rounds]))
    print("  noise:  ", spread([again / plain for plain, _, again in rounds]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as kernels:
        contenders = [Contender(kernels.enter_context(Kernel(folder))) for _ in range(3)]
        report(contenders, sized(contenders[0], Shape(512, 6, 256, 60), 0.1))
        report(contenders, sized(contenders[0], Shape(128, 100, 256, 60), 0.1))  # as many tensors as BERT-base has
        report(contenders, sized(contenders[0], Shape(512, 6, 256, 60, is_sharded=True), 0.1))
        report(contenders, Shape(16, 1, 4, 600))  # about 2 ms, most of it gloo's all-reduce
