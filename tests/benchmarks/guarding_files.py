"""What guarding files adds: each job runs in a fork that is guarded as a rank is, and in one that is not.

python tests/benchmarks/guarding_files.py [files] [start] [steps]
"""

import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from ddp_notebook._files import guard, nodes, stores
from ddp_notebook._files.listening import CallListener
from ddp_notebook._files.plan import GuardPlan
from ddp_notebook._internals import forking, linux_calls

MANY = 20_000


def forked(job, listener=None):
    """The seconds that the job took."""
    ours, theirs = multiprocessing.Pipe()
    if not (pid := forking.fork()):
        if listener:
            listener.leave()
            assert listener.join()
            guard.install()
        start = time.perf_counter()
        job()
        theirs.send(time.perf_counter() - start)
        os._exit(0)
    if listener:
        listener.start()
    os.waitpid(pid, 0)
    return ours.recv()


def guarded(job):
    """Also the seconds of the undo. It does all that the kernel and a supervisor do for a trial."""
    folder = stores.named(stores.new_name())
    with stores.outlived(folder):
        listener = CallListener(linux_calls.new_inotify())
        listener.follow(GuardPlan(str(folder), "always", str(folder)))
        seconds = forked(job, listener)
        listener.stop()
        start = time.perf_counter()
        assert not nodes.answer("always", folder).files.left
        undoing = time.perf_counter() - start
    listener.close()
    return seconds, undoing


def write_all(count, mode="w"):
    for number in range(count):
        with open(f"data/{number}", mode) as file:
            file.write("x")


def files():
    jobs = {
        "make": (False, write_all),
        "overwrite": (True, write_all),
        "append to": (True, lambda count: write_all(count, "a")),
        "remove": (True, lambda count: shutil.rmtree("data")),
        "read": (True, lambda count: [Path(f"data/{number}").read_bytes() for number in range(count)]),
    }
    for count in (1000, MANY):
        for name, (exist, job) in jobs.items():
            os.makedirs("data", exist_ok=True)
            write_all(count * exist)
            seconds, undoing = guarded(lambda: job(count))  # noqa: B023
            plain = forked(lambda: job(count))  # noqa: B023
            shutil.rmtree("data", ignore_errors=True)
            added = (seconds - plain) / count * 1000
            print(f"{name} {count:,} files: {seconds / plain:.2f}x, {added:+.3f} ms each; undo {undoing:.2f} s")


def start():
    def seconds(run):
        """Until the job runs, and from then on."""
        moment, begun = multiprocessing.RawValue("d"), time.monotonic()
        run(lambda: setattr(moment, "value", time.monotonic()))
        return moment.value - begun, time.monotonic() - moment.value

    rounds = [(*seconds(forked), *seconds(guarded)) for _ in range(40)]
    medians = [statistics.median(column) * 1000 for column in zip(*rounds, strict=True)]
    for name, plain, whole in zip(("start", "end"), medians[:2], medians[2:], strict=True):
        print(f"{name}: {whole / plain:.2f}x that of a bare fork, {whole - plain:+.1f} ms")


def steps():
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 512))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.utils.data.TensorDataset(torch.randn(256 * 40, 512))

    def train(workers):
        for (batch,) in torch.utils.data.DataLoader(data, 256, num_workers=workers):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    for workers in (0, 1):
        pairs = [(guarded(lambda: train(workers))[0], forked(lambda: train(workers))) for _ in range(15)]  # noqa: B023
        low, ratio, high = statistics.quantiles(a / b for a, b in pairs)
        step = statistics.median(b for _, b in pairs) / 40
        print(f"a {step * 1000:.1f} ms step, {workers} workers: {ratio:.3f}x ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["XDG_STATE_HOME"] = f"{scratch}/state"
        for name in sys.argv[1:] or ("start", "files", "steps"):
            globals()[name]()
