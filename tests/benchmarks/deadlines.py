"""The worst of five times for each thing that a trial promises to do within a deadline, in a real kernel.

python tests/benchmarks/deadlines.py
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from live_kernel import Kernel
from trials import is_gone, wait_for

ROUNDS = 5
PROGRAMS = """
%load_ext ddp_notebook
import signal, time, torch, torch.distributed as dist, ddp_notebook as dn

def stamp():
    print("stamp", time.time())

def ring(rank):
    stamp()
    dist.send(torch.ones(1), 1 - rank)

def deaf():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    time.sleep(0.5)
    stamp()
    time.sleep(600)

dn.trial(stamp)
"""


def stamps(cell):
    return [float(time) for time in re.findall(r"stamp ([\d.]+)", json.dumps(cell.widgets))]


def deadlock(kernel):
    cell = kernel.run("dn.trial(ring, device='cpu')")
    return time.time() - max(stamps(cell))


def line_and_interrupt(kernel):
    cell = kernel.start("dn.trial(deaf, device='cpu')").wait(until=stamps)
    seen = time.time()
    line = seen - min(stamps(cell))
    kernel.interrupt()
    cell.wait()
    return line, time.time() - seen


def orphans(folder):
    with Kernel(folder) as kernel:
        kernel.run(PROGRAMS)
        kernel.start("dn.trial(deaf, device='cpu')").wait(until=stamps)
        family, start = psutil.Process(kernel.pid).children(recursive=True), time.time()
        kernel.kill()
        wait_for(lambda: all(map(is_gone, family)))
        return time.time() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Kernel(folder) as kernel:
        kernel.run(PROGRAMS)
        rounds = [(deadlock(kernel), *line_and_interrupt(kernel), orphans(folder)) for _ in range(ROUNDS)]
    titles = {
        "a ring of sends ends the trial": 3,
        "a line leaves the kernel": 0.5,
        "an interrupt ends ranks that block every signal": 5,
        "no process outlives a killed kernel": 5,
    }
    for (title, target), times in zip(titles.items(), zip(*rounds, strict=True), strict=True):
        print(f"{title}: {max(times):.2f} s (target: {target} s)")
