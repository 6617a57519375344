"""Time and memory to explain a large log, beside the time that Python takes to go through its lines.

python tests/benchmarks/large_log.py [GIGABYTES] [RANKS] [--noisy]

With --noisy, a caught traceback comes every few hundred lines, so that no block of the log can be passed over.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from made_up_logs import by, traceback, watchdog

import ddp_notebook as dn

is_noisy = "--noisy" in sys.argv
numbers = [word for word in sys.argv[1:] if word != "--noisy"]
size, ranks = float(numbers[0] if numbers else 1) * 2**30, int(numbers[1] if numbers[1:] else 1024)
suspect = ranks * 2 // 3
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "slurm-1.out")
    with path.open("w") as file:
        lines = [
            f"{rank // 8:3}: [default{rank % 8}]:[rank{rank}]: step @ loss 1.9312 lr 3.0e-04\n" for rank in range(ranks)
        ]
        for rank in range(0, ranks * is_noisy, 512):
            lines[rank] += by(rank, traceback("OSError: retrying"))
        step, block = 0, "".join(lines)
        while file.tell() < size:
            file.write(block.replace("@", str(step := step + 1)))
        file.write("".join(line.partition("\n")[0] + "\n" for line in lines) * 3)
        file.writelines(watchdog(rank) for rank in range(ranks) if rank != suspect)
    start = time.perf_counter()
    with path.open() as file:
        count = sum(1 for _ in file)
    baseline = time.perf_counter() - start
    start, cpu = time.perf_counter(), time.process_time()
    trial = dn.load(path)
    str(trial)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
assert [(finding.kind, finding.ranks) for finding in trial.findings] == [("stall", (suspect,))], trial.findings[0]
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(f"{size / 2**30:g} GiB, {count:,} lines, {ranks} ranks: {seconds:.1f} s ({cpu:.1f} s of CPU), {peak:.0f} MiB")
print(f"{seconds / baseline:.1f} times the {baseline:.1f} s that counting its lines takes")
