"""What four steps do not show: what follows the training, what it does now and then, and what piles up."""

import textwrap
from pathlib import Path

import pytest

import ddp_notebook as dn

OPENING = """import collections, contextlib, itertools, types, torch, torch.distributed as dist
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
rank, args, state = dist.get_rank(), types.SimpleNamespace(every=500), types.SimpleNamespace(step=0, done=False)
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def take():
    model(torch.randn(2, 8, device="cuda")).sum().backward()
    optimizer.step()
    state.step += 1
def gather():
    torch.empty(2**28, device="cuda")
"""


def estimate(body, **options):
    Path("program.py").write_text(OPENING + textwrap.dedent(body))
    return dn.estimate("program.py", nprocs=2, timeout=200, **options)


def has_gathered(body):
    result = estimate(body)
    result.assert_ok()
    return result.peak > 2**30


@pytest.mark.parametrize(
    "loop",
    [
        "for step in range(10**6):\n    take()",
        "for epoch in range(100):\n    for step, _ in enumerate(\n        itertools.count(),\n    ):\n        take()",
        "steps = range(1000)\nwith contextlib.nullcontext():\n    for _ in steps:\n        take()\nassert len(steps)",
        "try:\n    for _ in range(1000):\n        take()\nfinally:\n    assert list(range(1)) == [0]",
        "while state.step < 1000 and args.every:\n    take()",
        "for step in range(1000): take()",
        "while not state.done:\n    take()",
        "while True:\n    take()\n    if state.step > 1000:\n        break",
    ],
)
def test_a_loop_that_ends_its_function_or_its_block_is_left(loop):
    assert has_gathered(f"def train():\n{textwrap.indent(loop, '    ')}\ntrain()\nassert state.step == 4\ngather()")


def test_a_loop_that_never_ends_is_not_left():
    assert not has_gathered("while True:\n    take()\ngather()")


@pytest.mark.parametrize(
    ("lines", "is_run"),
    [
        ("if step and step % 1000 == 0:\n    assert step == 3\n    gather()", True),
        ("if (\n    rank == 1\n    and (step + 1) % args.every == 0\n):\n    gather()", True),
        (
            "is_due = state.step % args.every == args.every - 1\nif is_due:\n    assert state.step == 4\n    gather()",
            True,
        ),
        ("if (step + 1) % 1000:\n    continue\ngather()", True),
        ("def save(step):\n    if step and not step % 1000:\n        gather()\nsave(step)", True),
        ("a = step % 50 == 0\nb = step % 70 == 0\nif a and b and step == 3:\n    gather()", True),
        ("if (rank + 1) % 8 == 0:\n    gather()", False),
        ("if step and step % 1000 == 0 and args.every < 0:\n    gather()", False),
        ("for step in range(1, 3):\n    if step % 1000 == 0:\n        gather()", False),
    ],
)
def test_what_is_due_every_so_many_steps_is_run_once(lines, is_run):
    loop = f"for step in range(10**6):\n    take()\n{textwrap.indent(lines, '    ')}"
    assert has_gathered(loop) == has_gathered(f"def train():\n{textwrap.indent(loop, '    ')}\ntrain()") == is_run


def test_a_save_every_so_many_epochs_is_run():
    assert has_gathered("""
        for epoch in range(1, 100):
            for _ in torch.utils.data.DataLoader(range(1000)):
                take()
            if epoch % 10 == 0:
                gather()""")


def test_a_generator_that_trains_in_every_fifth_step_is_counted():
    assert has_gathered("""
        generator = torch.nn.Linear(2**13, 2**13 + 1).cuda()
        other = torch.optim.Adam(generator.parameters(), fused=True)
        for step in range(10**6):
            take()
            if step % 5 == 4:
                generator(torch.randn(2, 2**13, device="cuda")).sum().backward()
                other.step()""")


def test_an_optimizer_that_starts_late_leaves_it_undecided():
    result = estimate("""
        critic = torch.nn.Linear(2**10, 2**10).cuda()
        other = torch.optim.Adam(critic.parameters())
        for step in range(10**6):
            take()
            if step > 5000:
                other.step()""")
    assert [each.kind for each in result.findings] == ["undecided"]
    assert "4.00 MiB of weights" in result.findings[0].message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("epochs", "batches", "kept", "each_epoch", "severities"),
    [
        (100, 1000, "collections.deque(maxlen=10)", "", []),
        (1000, 10, "[]", "kept.clear()", []),
        (1000, 10, "[]", "", ["error"]),
        (1, 1000, "[]", "", ["error"]),
        (100, 200, "[]", "kept.clear()", ["warning"]),
        (2, 10, "[]", "", ["warning"]),
    ],
)
def test_growth_is_an_error_only_if_it_would_fill_the_gpu(epochs, batches, kept, each_epoch, severities):
    body = f"""
        kept = {kept}
        for _ in range({epochs}):
            {each_epoch}
            for _ in torch.utils.data.DataLoader(range({batches})):
                kept.append(torch.empty(2**23, device="cuda"))
                take()"""
    result = estimate(body, gpu="T4")
    assert [(each.kind, each.severity) for each in result.findings] == [("out-of-memory", s) for s in severities]
    assert severities or result.peak > 10 * 2**25


@pytest.mark.parametrize("is_stepped_between", [False, True])
def test_passes_for_other_updates_or_other_models_are_not_told_to_use_no_sync(is_stepped_between):
    result = estimate(f"""
        first, second = (torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda()) for _ in range(2))
        own, other = (torch.optim.Adam(each.parameters()) for each in (first, second))
        batch = torch.ones(2, 8).cuda()
        while True:
            first(batch).sum().backward()
            if {is_stepped_between}:
                own.step()
                first(second(batch)).sum().backward()
            else:
                second(batch).sum().backward()
                own.step()
            other.step()""")
    assert result.traffic > 0
    assert "no_sync" not in str(result)
