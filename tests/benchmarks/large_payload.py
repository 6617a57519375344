"""Time and memory to give four ranks a 400 MiB tensor that they only read, against mp.spawn in the same run.

python tests/benchmarks/large_payload.py

Memory is the ranks' proportional set size, which counts a shared page once, and the peak growth of this
process, over the same with a tiny tensor.
"""

import os
import statistics
import tempfile
import time

import psutil
import torch
import torch.distributed as dist

import ddp_notebook as dn

MIB, RANKS, ROUNDS = 400, 4, 5


def read(tensor):
    tensor.sum()
    dist.barrier()
    memory = psutil.Process().memory_full_info().pss
    dist.barrier()
    return memory


def spawned(rank, folder, tensor):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    read(tensor)
    os._exit(0)  # as a trial's ranks do


def with_spawn(tensor):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        torch.multiprocessing.spawn(spawned, args=(folder, tensor), nprocs=RANKS)
        return time.perf_counter() - start


def with_trial(tensor):
    with open("/proc/self/clear_refs", "w") as marks:
        marks.write("5")  # resets the high-water mark
    before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    trial = dn.trial(read, (tensor,), nprocs=RANKS, device="cpu")
    seconds = time.perf_counter() - start
    assert trial.ok
    return seconds, sum(rank.value for rank in trial.ranks) + max(high_water_mark() - before, 0)


def high_water_mark():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def one_round():
    _, floor = with_trial(torch.ones(1))
    tensor = torch.ones(MIB * 2**18)
    seconds, memory = with_trial(tensor)
    return with_spawn(tensor), seconds, (memory - floor) / (MIB * 2**20)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with_trial(torch.ones(1))
    spawn, trial, copies = map(statistics.median, zip(*(one_round() for _ in range(ROUNDS)), strict=True))
    print(f"mp.spawn    {spawn:5.2f} s")
    print(f"warm trial  {trial:5.2f} s  {trial / spawn:.2f} of mp.spawn's time (target: at most 0.5)")
    print(f"copies of the tensor, beside the original: {copies:.2f} (target: at most 1.3)")
