"""Time of a cell on two live ranks, over that of the same cell under jupyter-distributed, in real kernels.

pip install jupyter-distributed && python tests/benchmarks/live_cells.py
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from live_kernel import Kernel

ROUNDS = 40
SETUP = """
import torch, torch.distributed as dist
if not dist.is_initialized():
    dist.init_process_group("gloo")
torch.set_num_threads(1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""
CELLS = {
    "all-reduce": "total = torch.ones(1)\ndist.all_reduce(total)\ntotal",
    "small step": "optimizer.zero_grad()\nmodel(torch.randn(8, 64)).square().mean().backward()\noptimizer.step()",
    "read a weight": "model.module[0].weight[0, 0].item()",
}


def seconds(kernel, cell):
    time.sleep(0.1)
    began = time.perf_counter()
    kernel.run(cell)
    return time.perf_counter() - began


if __name__ == "__main__":
    variables = {"JUPYTER_DISTRIBUTED_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Kernel(folder) as ours,
        Kernel(folder, variables, launcher="jupyter_distributed.kernel") as theirs,
    ):
        ours.run("%load_ext ddp_notebook\n%ddp_start -n 2")
        ours.run("%%ddp" + SETUP)
        theirs.run(SETUP)
        for name, cell in CELLS.items():
            pairs = [(seconds(ours, "%%ddp\n" + cell), seconds(theirs, cell)) for _ in range(ROUNDS)]
            here, there = (statistics.median(each) for each in zip(*pairs, strict=True))
            print(f"{name}: {here * 1000:.1f} ms against {there * 1000:.1f} ms, {here / there:.2f}")
        ours.run("%ddp_stop")
