"""The peak against a real run's, and what an estimate says when the GPU is too small."""

import gc
import random

import pytest
import torch
from large_models import stack, train, weights_of

import ddp_notebook as dn

GIB = 2**30


def estimate(gpu=None, nprocs=8, **kwargs):
    return dn.estimate(train, kwargs=kwargs, nprocs=nprocs, gpu=gpu, timeout=200)


@pytest.fixture
def first_of_four_ranks(monkeypatch):
    """gloo frees tensors in threads of its own, where the profiler does not see it."""
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def wrap(*args, kind=torch.nn.parallel.DistributedDataParallel, **kwargs):
        (model := kind(*args, init_sync=False, **kwargs)).register_comm_hook(None, noop_hook)
        return model

    monkeypatch.setattr(torch.nn.parallel, "DistributedDataParallel", wrap)
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield
    torch.distributed.destroy_process_group()


def real_peak(**settings):
    """Every tensor is computed, and the CPU's allocator tells the profiler of every block."""
    gc.collect()  # or it would hear of earlier tests' tensors being freed
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        train(device="cpu", steps=3, **settings)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_the_peak_is_that_of_a_real_run(seed, first_of_four_ranks):
    choose = random.Random(seed).choice
    settings = {
        "wrapper": ["ddp", "fsdp2" if torch.__version__ >= "2.7" else "ddp", "none"][seed % 3],
        "width": choose([128, 192, 256]),
        "layers": choose([2, 3, 5]),
        "batch_size": choose([16, 300, 1024]),
        "optimizer": choose(["AdamW", "SGD", "Adam"]),
        "kernels": choose(["plain", "foreach", "fused"][: 2 if seed % 3 == 1 else 3]),  # DTensor has no fused SGD
        "checkpoints": choose([False, True]),
        "accumulation": choose([1, 2]),
        "bucket_view": choose([False, True]),
    }

    assert estimate(nprocs=4, **settings).peak == pytest.approx(real_peak(**settings), rel=0.01), settings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "before", "after"),
    [
        ("Halve the batch", {"batch_size": 16384}, {"batch_size": 8192}),
        ("Checkpoint activations", {"batch_size": 16384}, {"checkpoints": True}),
        ("Compute in 16 bits", {"batch_size": 16384}, {"autocast": True}),
        ("Shard it over the GPUs", {}, {"wrapper": "fsdp2"}),
        ("Shard over twice as many GPUs", {"wrapper": "fsdp2", "nprocs": 2}, {"nprocs": 4}),
        ("Keep the weights in 16 bits", {}, {"dtype": torch.bfloat16}),
        ("Use a fused optimizer", {"kernels": "foreach"}, {"kernels": "fused"}),
        ("Let DDP's buckets be the gradients", {}, {"bucket_view": True}),
        ("Let DDP's buckets be the gradients", {"batch_size": 1024}, {"bucket_view": True}),
        (
            "Build it on the meta device",
            {"wrapper": "whole, then fsdp2", "nprocs": 64, "layers": 16},
            {"wrapper": "fsdp2"},
        ),
        ("Shard each layer by itself", {"wrapper": "fsdp2 as one", "layers": 16}, {"wrapper": "fsdp2"}),
    ],
)
def test_a_saving_is_about_what_the_change_gives(change, before, after):
    first = estimate(gpu=0.5, **before)
    (saving,) = [each for each in first.savings if each.change == change]
    given = first.peak - estimate(**before | after).peak
    assert first.peak - saving.peak == pytest.approx(given, rel=0.25)


@pytest.mark.slow
def test_fsdp1_around_the_whole_model_is_told_to_shard_each_layer():
    result = estimate(gpu=0.5, wrapper="fsdp1 as one", layers=16)
    (saving,) = [each for each in result.savings if each.change == "Shard each layer by itself"]
    given = result.peak - estimate(wrapper="fsdp1", layers=16).peak
    assert result.peak - saving.peak == pytest.approx(given, rel=0.25)
    assert result.parts["activations"] < weights_of(2048, 2)


def test_gradients_that_share_a_buffer_are_named_after_their_layer():
    result = estimate(wrapper="fsdp2", nprocs=2, layers=16, width=512)
    assert {each.module for each in result.holders if each.part == "gradients"} - {""} == {"model.*"}


@pytest.mark.slow
def test_bucket_views_are_not_offered_where_the_peak_comes_before_the_gradients():
    assert not [each for each in estimate(gpu=0.5, batch_size=16384).savings if "buckets" in each.change]


def one_long_sample():
    model = stack(2048, 2).cuda()
    optimizer = torch.optim.Adafactor(model.parameters())
    for block in model:
        block.checkpoints = True
    model(torch.randn(1, 2**17, 2048, device="cuda")).sum().backward()
    optimizer.step()


def test_the_changes_that_are_offered_can_be_made_on_that_program_and_gpu():
    result = dn.estimate(one_long_sample, nprocs=1, gpu="T4")
    assert [saving.change for saving in result.savings] == ["Halve the size of a sample", "Compute in 16 bits"]
    assert "GradScaler" in result.savings[1].how
    assert result.holders[0].module == "model.*"  # it is made in the backward pass


def tied_in_sixteen_bits(batch_size):
    layer = torch.nn.Linear(8192, 8192).cuda()
    optimizer = torch.optim.SGD(layer.parameters())
    with torch.autocast("cuda", torch.bfloat16):
        loss = layer(layer(torch.randn(batch_size, 8192, device="cuda"))).sum()
    loss.backward()
    optimizer.step()


def test_the_terms_of_a_weights_gradient_are_not_taken_to_shrink_with_the_batch():
    result = dn.estimate(tied_in_sixteen_bits, (8,), nprocs=1, gpu=0.25)
    assert result.parts["activations"] < 2**21
    assert "Halve the batch" not in [saving.change for saving in result.savings]


def test_too_large_a_model_names_the_line_its_whole_need_and_what_helps_most():
    result = estimate(gpu=1.5, layers=4)
    (finding,) = result.findings
    assert (finding.kind, finding.locations[0].source) == ("out-of-memory", "loss.backward()")
    assert result.peak == pytest.approx(5 * weights_of(2048, 4), rel=0.01)
    assert all(saving.change in finding.fix for saving in result.savings[:2])
    assert {each.module for each in result.holders if each.part == "optimizer"} == {"model.*.up", "model.*.down"}
    with pytest.raises(AssertionError, match="out-of-memory"):
        result.assert_ok()
    assert dn.load(result.save("estimate.json")) == result


def gather(model):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    torch.save(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), "whole.pt")


@pytest.mark.slow
@pytest.mark.parametrize("steps", [2, 10])
def test_gathering_a_state_dict_after_the_loop_counts(steps, folder):
    result = estimate(gpu=1.5, wrapper="fsdp2", nprocs=32, layers=12, steps=steps, afterwards=gather)
    assert result.peak > weights_of(2048, 12)
    assert result.findings[0].locations[0].function == "gather"
    assert result.savings[0].change.startswith("Save shards")
    assert result.parts["activations"] < weights_of(2048, 1)
    assert not list(folder.iterdir())


def keeping(what):
    kept, batch = [], torch.ones(4096, 512)
    ways = {
        "an output's graph": lambda model, loss: kept.append(model(batch.cuda()).mean()),
        "the loss": lambda model, loss: kept.append(loss),
        "a number": lambda model, loss: kept.append(loss.detach()),
        "the latest output": lambda model, loss: kept.__setitem__(slice(None), [model(batch.cuda())]),
    }
    train("none", 512, 2, each_step=ways[what])


@pytest.mark.parametrize(
    ("what", "severities"),
    [
        pytest.param("an output's graph", ["error"], marks=pytest.mark.slow),
        pytest.param("the loss", ["warning"], marks=pytest.mark.slow),
        ("a number", []),
        ("the latest output", []),
    ],
)
def test_memory_that_grows_with_each_step_is_a_finding(what, severities):
    result = dn.estimate(keeping, (what,), nprocs=1, gpu="T4", timeout=200)
    assert [(each.kind, each.severity) for each in result.findings] == [("out-of-memory", s) for s in severities]


def evaluating(way):
    def evaluate(model):
        kept, lengths = [], iter([512, 600, 700, 800, 900])
        for batch in torch.utils.data.DataLoader(range(4 * 1000), 4):
            with torch.no_grad():
                output = model(torch.randn(len(batch), next(lengths) if way == "latest" else 512, 512, device="cuda"))
            ways = {"list": [*kept, output], "cpu": [*kept, output.cpu()], "latest": [output]}
            kept = ways.pop(way, None) or [torch.cat([*kept, output])]
            del ways

    train("none", 512, 2, steps=4, afterwards=evaluate)


@pytest.mark.parametrize(("way", "copies"), [("list", 1), ("cat", 2), ("cpu", 0), ("latest", 0)])
def test_what_an_evaluation_keeps_is_counted_for_all_its_batches(way, copies):
    result = dn.estimate(evaluating, (way,), nprocs=1, gpu=3, timeout=200)
    assert result.peak == pytest.approx(copies * 1000 * 4 * 2**20, abs=2**28), result
    assert [each.kind for each in result.findings] == ["out-of-memory"] * bool(copies)


SCRIPT = """import argparse, large_models
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=4)
size = parser.parse_args().batch_size
{check}
large_models.train("none", 2048, 2, size)
"""


@pytest.mark.slow
@pytest.mark.parametrize("args", [[], ["--batch-size=100000"], ["--batch-size", "8"]])
def test_the_largest_value_of_a_flag_fits_and_a_little_more_does_not(args, folder):
    (folder / "train.py").write_text(SCRIPT.format(check=""))
    largest = dn.estimate("train.py", args, nprocs=1, gpu=4, largest="batch_size").largest
    fits = [estimate(4, 1, wrapper="none", layers=2, batch_size=size).ok for size in (largest, int(largest * 1.05))]
    assert fits == [True, False]


@pytest.mark.slow
def test_where_the_program_refuses_values_the_largest_is_a_power_of_two(folder):
    (folder / "train.py").write_text(SCRIPT.format(check="assert 2**20 % size == 0"))
    result = dn.estimate("train.py", nprocs=1, gpu=4, largest="batch_size")
    assert (result.ok, result.largest) == (True, 8192)


@pytest.mark.slow
def test_there_is_no_largest_where_nothing_fits_or_the_value_does_not_matter():
    small = dn.estimate(train, ("none", 2048, 2), nprocs=1, gpu=0.5, largest="batch_size")
    assert (small.largest, small.findings[0].kind) == (None, "out-of-memory")
    idle = dn.estimate(lambda seed=1: train("none", 512, 2), nprocs=1, gpu=4, largest="seed")
    assert (idle.largest, idle.findings[0].kind) == (None, "undecided")
