"""Time to take in and diagnose generated events for 1,024 ranks, over that for 100.

python tests/benchmarks/diagnosis.py
"""

import sys
import time
from pathlib import Path

from ddp_notebook._diagnose import snapshot

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from generated import job, replay


def seconds(size):
    stream, times = list(job(size, odd=size // 2)), []
    for _ in range(9):
        start = time.perf_counter()
        diagnosis = replay(size, stream)
        assert diagnosis.findings("deadlocked")[0].ranks == (size // 2,)
        snapshot.ranks(diagnosis.history, final=True)
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    few, many = seconds(100), seconds(1024)
    print(f"100 ranks {few:.3f} s, 1,024 ranks {many:.3f} s: {many / few:.1f} times as long (target: at most 13)")
