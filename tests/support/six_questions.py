"""Asks an installed package each of the README's questions, from an empty folder. It needs no optional package."""

import subprocess
import sys
import threading
from pathlib import Path

import ddp_notebook as dn

PROGRAM = """
import os, sys, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

fault = sys.argv[1]
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(0)
width = 2**16 if fault == "size" else 4
data = torch.randn(4096, width if fault != "size" else 1)
model = nn.parallel.DistributedDataParallel(nn.Linear(width, width).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(data, 8, sampler=DistributedSampler(data))
for epoch in range(9):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        loss = model(batch.cuda().expand(-1, width)).square().mean()
        (loss / dist.get_world_size() if fault == "scale" else loss).backward()
        optimizer.step()
        if fault == "hang" and dist.get_rank() == 0:
            dist.barrier()
    if fault == "save" and dist.get_rank() == 0:
        torch.save(model.state_dict(), "no-such-folder/last.pt")
"""
LOG = """[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 7, in <module>
[rank1]:     labels = batch["labels"]
[rank1]: KeyError: 'labels'
"""


def expect(question, result, kind):
    assert [finding.kind for finding in result.findings][:1] == [kind], f"{question}\n{result}"
    print(f"{question} {kind}", file=sys.stderr)


if __name__ == "__main__":
    assert not Path(dn.__file__).is_relative_to(Path(__file__).parents[2] / "ddp_notebook"), "This is the checkout."
    Path("train.py").write_text(PROGRAM)
    Path("slurm-7.out").write_text(LOG)
    expect("It won't pickle:", report := dn.check({"guard": threading.Lock()}), "unpicklable")
    assert "guard" in report.graph().source
    expect("It hangs:", dn.trial("train.py", ["hang"], nprocs=2, timeout=120), "collective-mismatch")
    expect("It trains differently:", dn.compare("train.py", ["scale"], nprocs=2, steps=3), "explained-difference")
    expect("Will it fit?", dn.estimate("train.py", ["size"], gpu="T4"), "out-of-memory")
    expect("Will it survive the night?", dn.trial("train.py", ["save"], nprocs=2, steps=3), "exception")
    expect("Why did it die?", dn.load("slurm-7.out"), "exception")
    command = [sys.executable, "-c", "import sys; from ddp_notebook._cli import main; sys.exit(main())"]
    assert "KeyError" in subprocess.run([*command, "show", "slurm-7.out"], capture_output=True, text=True).stdout
