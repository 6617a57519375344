"""What four steps do not show: what follows the training, what it does now and then, and what piles up."""

import random
import textwrap
import types
from pathlib import Path

import pytest
import torch

import ddp_notebook as dn
from ddp_notebook._display import estimates

SLOW = pytest.mark.slow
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


def test_its_passes_are_also_measured_beside_its_optimizers_state():
    body = """
        generator = torch.nn.Linear(2**12, 2**12).cuda()
        other = torch.optim.Adam(generator.parameters(), fused=True)
        for step in range(1, 10**6):
            take()
            if step % 16 == 0:
                take()
            if step % {every} == 0:
                generator(torch.randn(2**14, 2**12, device="cuda")).sum().backward()
                other.step()"""
    seldom, always = (estimate(body.format(every=every)) for every in (50, 1))
    seldom.assert_ok()
    assert seldom.peak == pytest.approx(always.peak, rel=0.01)


@pytest.mark.parametrize(
    "head",
    [
        "for step in range(10**6):",
        pytest.param("for step, _ in enumerate(torch.utils.data.DataLoader(range(10**4))):", id="a loader"),
    ],
)
@pytest.mark.parametrize(
    ("lines", "is_run"),
    [
        ("if step and step % 1000 == 0:\n    gather()", True),
        pytest.param("is_due = step % 1000 == 999\nif is_due:\n    gather()", True, marks=SLOW),
        pytest.param("def save():\n    if step % 1000 == 999:\n        gather()\nsave()", True, marks=SLOW),
        pytest.param("if step > 5000 and step % 100 == 0:\n    gather()", True, marks=SLOW),
        ("if step + 1 >= args.every:\n    gather()", True),
        pytest.param("if step < 100:\n    pass\nelif step < 200:\n    pass\nelse:\n    gather()", True, marks=SLOW),
        pytest.param("if 100 <= step < 200:\n    gather()", True, marks=SLOW),
        pytest.param("if step in (100, 200):\n    gather()", True, marks=SLOW),
        pytest.param("if step >= 0.75 * args.every:\n    gather()", True, marks=SLOW),
        pytest.param("done = 0 * args.every + step\nif done > 100:\n    gather()", True, marks=SLOW),
        pytest.param("if rank > 5:\n    gather()", False, marks=SLOW),
        pytest.param("if step == -1 or step > float('inf'):\n    gather()", False, marks=SLOW),
        pytest.param("if step > 100 and args.every < 0:\n    gather()", False, marks=SLOW),
        pytest.param("if step > 100:\n    raise RuntimeError", False, marks=SLOW),
    ],
)
def test_what_comes_before_the_step_at_a_later_count_is_run(head, lines, is_run):
    loop = f"{head}\n{textwrap.indent(lines, '    ')}\n    take()"
    assert has_gathered(f"def train():\n{textwrap.indent(loop, '    ')}\ntrain()") == is_run


@pytest.mark.parametrize("test", ["epoch == 5", "epoch % 10 == 9"])
def test_a_count_that_the_range_never_reaches_is_not_brought_forward(test):
    assert not has_gathered(f"""
        for epoch in range(3):
            for _ in range(1000):
                take()
            if {test}:
                gather()
        assert state.step == 4""")


def test_ranks_go_on_for_as_many_steps_whichever_lines_they_run():
    assert has_gathered("""
        for step in range(10**6):
            if rank == 0:
                if step > 100:
                    gather()
            take()
            dist.broadcast_object_list(told := [step if rank == 0 else None])
            assert told == [step]""")


FINE_TUNING = """
body, head = torch.nn.Linear(2**12, 2**12).cuda().requires_grad_(False), torch.nn.Linear(2**12, 2).cuda()
optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()])
loader = torch.utils.data.DataLoader(torch.zeros(10**4 + 1, 1), batch_size=2**10)
def epoch_of(optimizer, thaw_at=None):
    for step, batch in enumerate(loader):
        head(body(batch.cuda().repeat(1, 2**12))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == thaw_at:
            body.requires_grad_()
def thaw(epoch):
    if epoch >= 5:
        body.requires_grad_()
"""


@pytest.mark.parametrize(
    "stages",
    [
        "for epoch in range(9):\n    epoch_of(optimizer)\n    if epoch == 5:\n        body.requires_grad_()",
        "epoch_of(optimizer)\nbody.requires_grad_()\nepoch_of(optimizer)",
        pytest.param("for epoch in range(9):\n    thaw(epoch)\n    epoch_of(optimizer)", marks=SLOW),
        pytest.param("epoch_of(optimizer, thaw_at=8)", marks=SLOW),
        pytest.param(
            "epoch_of(optimizer)\nbody.requires_grad_()\nepoch_of(torch.optim.AdamW(body.parameters()))", marks=SLOW
        ),
    ],
)
def test_weights_that_are_unfrozen_later_need_what_they_would_from_the_start(stages):
    later = estimate(FINE_TUNING + stages)
    later.assert_ok()
    assert later.peak == pytest.approx(estimate(FINE_TUNING + "thaw(5)\nepoch_of(optimizer)").peak, rel=0.01)
    assert not any("are frozen" in note for note in later.notes)


FAILING_STAGE = """
losses = []
for step in range(10**6):
    losses.append(take())
    if step > 100:
        {first}
        losses[-100]
{afterwards}"""


def test_a_stage_that_fails_when_it_is_run_early_is_left_out_and_that_is_said():
    result = estimate(FAILING_STAGE.format(first="", afterwards="gather()"))
    assert (result.findings, result.peak > 2**30) == ((), True)
    with pytest.raises(
        AssertionError, match=r"but not all was measured\s+The later stages.*IndexError.*step was set to 101"
    ):
        result.assert_ok()


def test_one_that_has_needed_more_before_it_fails_leaves_it_undecided():
    result = estimate(FAILING_STAGE.format(first="gather()", afterwards=""))
    assert ([each.kind for each in result.findings], result.peak > 2**30) == (["undecided"], True)


@pytest.mark.parametrize(
    ("program", "what"),
    [
        (
            "for step in range(10**6):\n    kept.append(take())\n    if step % 99 == 98:\n        kept[-99]",
            "What is due",
        ),
        ("for epoch in range(50):\n    for _ in loader:\n        take()\n    kept.append(0)\nkept[49]", "The rest of"),
    ],
)
def test_code_that_misses_the_skipped_steps_is_told_as_not_measured(program, what):
    result = estimate(f"kept, loader = [], torch.utils.data.DataLoader(range(99))\n{program}", gpu=1)
    assert result.ok
    assert not result.findings
    assert [note for note in result.notes if note.startswith(what) and "IndexError" in note]
    assert "smoke test" not in str(result)
    assert estimates.outline(result)[0].tone == "warn"
    with pytest.raises(AssertionError, match="unwatched"):
        result.assert_ok()


def test_a_count_is_not_carried_past_the_end_of_the_run():
    assert has_gathered("""
        rates, done = [0.1] * 5000, 0
        for epoch in range(50):
            for _ in range(100):
                rates[done]
                take()
                done += 1
                if done == 5000:
                    gather()""")


@pytest.mark.parametrize(
    "program",
    [
        """
        def later(count, start=300):
            if count < start:
                return
            gather()
        for step in range(10**6):
            take()
            later(step)""",
        """
        counts = {"seen": 0, "next": 5000}
        while counts["seen"] < 10**6:
            take()
            counts["seen"] += 2
            is_due = counts["seen"] >= counts["next"]
            if is_due:
                gather()""",
        """
        sizes = {3: 1, 6: 2**28}
        for state.epoch in range(10):
            size = sizes[state.epoch] if state.epoch in sizes else 1
            for _ in range(1000):
                torch.empty(size, device="cuda")
                take()""",
        """
        loader = torch.utils.data.DataLoader(range(1000))
        for epoch in range(10):
            for i, _ in enumerate(loader):
                done = epoch * len(loader) + i
                torch.empty(2**28 if done / 10_000 > 0.5 else 1, device="cuda")
                take()""",
        """
        class Loss(torch.nn.Module):
            def forward(self, count):
                return count > 100 and gather()
        loss = Loss()
        for step in itertools.count():
            loss(step)
            take()
            if step > 1000:
                break""",
        """
        def fit(size):
            for _ in range(1000):
                torch.empty(size, device="cuda")
                take()
        for size in [1, 2, 2**28]:
            fit(size)""",
        """
        for i, _ in enumerate(torch.utils.data.DataLoader(range(1000))):
            model(torch.ones(8, device="cuda")).sum().backward()
            if (i + 1) % 4 == 0 or i + 1 == 1000:
                optimizer.step()
                if (i + 1) // 4 % 20 == 0:
                    gather()""",
        """
        for step in range(1000):
            take(), take(), take()
        gather()""",
        """
        for step in range(10**6):
            take()
            if step == 100:
                kept = torch.empty(2**27 + 2**20, device="cuda")
            if step % 1000 == 999:
                torch.empty(len(kept), device="cuda")""",
        """
        for step in range(1000):
            take()
            if step == 999:
                gather()""",
        """
        for step in range(10**6):
            for start, size in [(0, 1), (10**4, 2**28)]:
                if step >= start:
                    torch.empty(size, device="cuda")
            take()""",
        """
        stages = [{"until": 100, "size": 1}, {"until": 10**9, "size": 2**28}]
        for step in range(10**6):
            torch.empty(next(each["size"] for each in stages if step < each["until"]), device="cuda")
            take()""",
        """
        sizes = {0: 1, 3: 2**28}
        for epoch in range(9):
            for start, size in sizes.items():
                torch.empty(size if epoch == start else 1, device="cuda")
            for _ in range(1000): take()""",
        """
        for epoch in range(9):
            for start, size in zip([0, 3], [1, 2**28]):
                torch.empty(size if epoch == start else 1, device="cuda")
            for _ in range(4):
                take()""",
        """
        for epoch in range(9):
            torch.empty(2**28 if epoch > 4 else 1, device="cuda")
            for _ in range(1000):
                take()
        assert epoch >= 5""",
        """
        for epoch in range(30):
            for _ in range(1000):
                torch.empty([1, 2, 2**28][epoch // 10], device="cuda")
                take()""",
        """
        compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda()))
        def rate(step):
            if step >= 2000:
                assert 0 <= step - 2000
        for step in range(10**6):
            if step % 2000 == 1999:
                gather()
            rate(step), compiled(torch.ones(1).cuda()).backward()
            take()""",
    ],
    ids=[
        *("a guard in a helper", "a flag from a dict", "a table of epochs", "a share of the run", "in forward"),
        *("a list of phases", "accumulation", "several steps a round", "a period that rests on a stage", "the last"),
        *(
            "milestones",
            "a generator",
            "a dict's items",
            "zipped lists",
            "a loop that ends the epoch",
            "an index",
            "a compiled model and an assertion",
        ),
    ],
)
def test_a_later_count_is_reached_however_the_code_asks_for_it(program):
    assert has_gathered(program)


@pytest.mark.parametrize(
    "head", ["while state.step < 5000:", "for _ in range(5000):", "while True:\n    if state.step == 5000: break"]
)
def test_a_stage_that_is_turned_off_by_a_late_start_is_not_run(head):
    assert not has_gathered(f"{head}\n    take()\n    if state.step > 10**9:\n        gather()\nassert state.step == 4")


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=SLOW) for seed in range(1, 24))])
def test_the_peak_is_that_of_the_highest_count_that_the_loop_really_meets(seed):
    choose = random.Random(seed).choice
    lines = [
        f"if {choose(['step', 'step + 1', 'state.step', 'step // 4', '2 * step'])} {choose(['>', '>=', '=='])} "
        f"{choose([8, 20, 44, 300, 10**5])}: need({size})"
        for size in (1, 2, 3)
    ]
    lines.insert(choose(range(4)), "take()")
    loop = choose(["for step in range(200):", "for step, _ in enumerate(loader):"])
    program = "\n    ".join([loop, *(line.replace(": ", ":\n        ") for line in lines)])
    program = f"loader = torch.utils.data.DataLoader(range(200))\n{program}"
    needs, state = [0], types.SimpleNamespace(step=0)
    names = {"torch": torch, "state": state, "need": needs.append}
    exec(program, names | {"take": lambda: setattr(state, "step", state.step + 1)})

    result = estimate(f"need = lambda size: torch.empty(size * 2**28, device='cuda').shape\n{program}")
    result.assert_ok()
    assert round(result.peak / 2**30) == max(needs), program


def test_the_traffic_of_a_step_leaves_out_what_was_brought_forward():
    assert not estimate("""
        for step in range(10**6):
            if step % 1000 == 999:
                dist.all_reduce(torch.empty(2**28, device="cuda"))
            take()""").traffic


@pytest.mark.parametrize(
    ("before", "epochs", "copies"),
    [
        ("", 9, 1),
        pytest.param("best = copy.deepcopy(large.state_dict())", 9, 1, marks=SLOW),
        pytest.param("", 1, 0, marks=SLOW),
    ],
)
@pytest.mark.parametrize(
    "keep",
    [
        "copy.deepcopy(large.state_dict())",
        pytest.param("copy.deepcopy(large)", marks=SLOW),
        pytest.param("[each.detach().clone() for each in large.parameters()]", marks=SLOW),
    ],
)
def test_a_copy_of_the_best_weights_is_held_while_the_next_epoch_trains(before, epochs, copies, keep):
    result = estimate(f"""
        import copy
        large = torch.nn.Linear(2**13, 2**13).cuda()
        {before}
        for epoch in range({epochs}):
            for _ in range(1000):
                gather()
                take()
            best = {keep}""")
    assert result.peak == pytest.approx(2**30 + (1 + copies) * 2**28, rel=0.01)


def test_an_optimizer_that_waits_for_the_clock_leaves_it_undecided():
    result = estimate("""
        import time
        critic, start = torch.nn.Linear(2**10, 2**10).cuda(), time.time()
        other = torch.optim.Adam(critic.parameters())
        for step in range(10**6):
            take()
            if time.time() - start > 5000:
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
