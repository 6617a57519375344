"""Time and memory of an estimate, for Llama-7B on 8 ranks and Llama-70B on 512, beside importing their libraries.

python tests/benchmarks/estimates.py [7b] [70b]
"""

import contextlib
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

JOBS = {"7b": {"nnodes": 1, "kwargs": {}}, "70b": {"nnodes": 64, "kwargs": {"checkpoints": True}}}
IMPORTS = "import torch._dynamo, torch.distributed.fsdp; from transformers import LlamaForCausalLM"


@contextlib.contextmanager
def watching_memory():
    """The most that this process and all below it held together, with shared pages counted once."""
    done, most = threading.Event(), [0]

    def watch():
        while not done.wait(0.5):
            with contextlib.suppress(psutil.Error):
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                most[0] = max(most[0], sum(each.memory_full_info().pss for each in family))

    threading.Thread(target=watch, daemon=True).start()
    yield most
    done.set()


def main(sizes):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", IMPORTS], check=True)
    print(f"importing torch and transformers: {(baseline := time.perf_counter() - start):.1f} s")
    for size in sizes:
        start = time.perf_counter()
        with watching_memory() as most:
            from large_models import sharded_llama

            import ddp_notebook as dn

            result = dn.estimate(sharded_llama, (size,), **JOBS[size])
        seconds = time.perf_counter() - start
        result.assert_ok()
        print(
            f"Llama-{size} on {8 * result.nnodes} ranks: {seconds:.1f} s ({seconds / baseline:.1f} times the imports) "
            f"and {most[0] / 2**30:.2f} GiB here, for a peak of {result.peak / 2**30:.1f} GiB"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or list(JOBS))
