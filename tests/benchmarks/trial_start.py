"""Time from the call to the result of one DDP step on two ranks, against mp.spawn in the same run.

python tests/benchmarks/trial_start.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import ddp_notebook as dn

ROUNDS = 5


def step():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()


def spawned(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    group = dist.group.WORLD  # noqa: F841 (torch 2.13 can deadlock if the group is freed before DDP is)
    step()
    dist.destroy_process_group()
    os._exit(0)  # as a trial's ranks do; gloo's threads can abort an interpreter that is shutting down


def with_spawn():
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        torch.multiprocessing.spawn(spawned, args=(folder,), nprocs=2)
        return time.perf_counter() - start


def with_trial():
    start = time.perf_counter()
    assert dn.trial(step, nprocs=2, device="cpu").ok
    return time.perf_counter() - start


def in_a_new_process():
    """The first trial of a process that has imported torch, and the median of ten more."""
    output = subprocess.run([sys.executable, __file__, "trials"], capture_output=True, text=True, check=True).stdout
    return [float(word) for word in output.splitlines()[-1].split()]


if __name__ == "__main__":
    if sys.argv[1:] == ["trials"]:
        first, *later = (with_trial() for _ in range(11))
        print(first, statistics.median(later))
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        rounds = [(with_spawn(), *in_a_new_process()) for _ in range(ROUNDS)]
        spawn, cold, warm = map(statistics.median, zip(*rounds, strict=True))
        print(f"mp.spawn    {spawn:6.3f} s")
        print(f"cold trial  {cold:6.3f} s  {cold / spawn:.2f} of mp.spawn's time (target: at most 1)")
        print(f"warm trial  {warm:6.3f} s  {spawn / warm:.0f} times sooner (target: at least 25)")
