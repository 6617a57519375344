"""The time of `check` with one planted culprit, over that of `pickle.dumps` on the clean object.

Run it as `python tests/benchmarks/check.py`, or name some of: tuples, objects, scaling, culprits, bert.
"""

import contextlib
import gc
import pickle
import statistics
import sys
import tempfile
import threading
import time
import types
import weakref

import psutil

import ddp_notebook

RUNS = 5


class Sample:
    def __init__(self, number):
        self.number, self.name, self.weight = number, f"sample-{number}", number / 7


def seconds(action):
    times = []
    for _ in range(RUNS):
        gc.collect()
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@contextlib.contextmanager
def planted(holder):
    holder.guard = threading.Lock()
    yield
    del holder.guard


def check(obj, culprit):
    (finding,) = ddp_notebook.check(obj).findings
    assert finding.paths == (culprit,), finding


def compare(title, obj, holder, culprit, target):
    baseline = seconds(lambda: pickle.dumps(obj))
    with planted(holder):
        ours = seconds(lambda: check(obj, culprit))
    print(f"{title}: {ours:.3f} s against {baseline:.3f} s, {ours / baseline:.2f}x (at most {target}x)")


def tuples():
    data = types.SimpleNamespace(rows=[(f"row-{number}", number) for number in range(1_000_000)])
    compare("A million (str, int) tuples", data, data, "obj.guard", 2)


def objects():
    data = types.SimpleNamespace(samples=[Sample(number) for number in range(200_000)])
    compare("200,000 small objects", data, data.samples[123_456], "obj.samples[123456].guard", 4)


class Hooked(Sample):
    def __setstate__(self, state):
        vars(self).update(state)


def scaling():
    for kind, count in ((Sample, 50_000), (Hooked, 5_000)):
        times = []
        for size in (count, 10 * count):
            samples = [kind(number) for number in range(size)]
            with planted(samples[7]):
                times.append(seconds(lambda samples=samples: check(samples, "obj[7].guard")))
        print(f"{10 * count:,} {kind.__name__} objects against {count:,}: {times[1] / times[0]:.1f}x (at most 13x)")


def culprits():
    samples = [Sample(number) for number in range(50_000)]
    start = time.perf_counter()
    report = ddp_notebook.check(types.SimpleNamespace(watched=[weakref.ref(sample) for sample in samples]))
    print(f"50,000 culprits in one list: {len(str(report).splitlines())} lines, {time.perf_counter() - start:.2f} s")


def extra_memory(action):
    """The peak of what this process gains, plus the pages that are its children's alone."""
    process, peak, done = psutil.Process(), 0, threading.Event()
    before = process.memory_info().rss

    def sample():
        nonlocal peak
        while not done.wait(0.002):
            with contextlib.suppress(psutil.Error):
                children = sum(child.memory_full_info().uss for child in process.children())
                peak = max(peak, process.memory_info().rss - before + children)

    sampler = threading.Thread(target=sample)
    sampler.start()
    action()
    done.set()
    sampler.join()
    return peak


def bert():
    import lightning
    import torch
    import transformers
    from lightning.pytorch.demos.boring_classes import BoringModel

    model = BoringModel()
    model.layer = transformers.BertModel(transformers.BertConfig())
    model.training_step = lambda batch, index=0: model.layer(batch).pooler_output.mean()
    model.validation_step = None
    model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(max_steps=1, accelerator="cpu", default_root_dir=folder, logger=False, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 8, dtype=torch.long)))
    del model.training_step, model.validation_step, model.configure_optimizers
    culprit = "obj.lightning_module.layer.encoder.layer[7].guard"
    compare("A fitted Trainer with BERT-base and AdamW", trainer, model.layer.encoder.layer[7], culprit, 0.3)
    tensor_bytes = ddp_notebook.check(trainer).trees[0].nodes[0].tensor_bytes
    with planted(model.layer.encoder.layer[7]):
        extra = extra_memory(lambda: check(trainer, culprit))
    share = f"{extra / tensor_bytes:.3f}x (at most 0.1x)"
    print(f"  extra memory: {extra >> 20} MiB for {tensor_bytes >> 20} MiB of tensors, {share}")


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (tuples, objects, scaling, culprits, bert)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
