"""Ranks that stay alive between cells."""

import re
import threading
import time

import psutil
import pytest
import torch
from torch import nn
from trials import UNSEEDED, assert_healthy, contents, is_gone, only, values, wait_for

import ddp_notebook as dn
from ddp_notebook._api.start import run_cell

SETUP = """
import os, time, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train(steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
"""


class Notebook:
    def __init__(self, ranks):
        self.ranks, self.names = ranks, {"__name__": "__main__"}

    def __call__(self, source, **options):
        return run_cell(self.ranks, source, self.names, "", **options)

    def define(self, source):
        exec(source, self.names)


def start(**options):
    return dn.start(**{"nprocs": 2, "device": "cpu", "seed": UNSEEDED, "timeout": 60} | options)


@pytest.fixture
def cell(folder):
    with start() as ranks:
        assert_healthy((cell := Notebook(ranks))(SETUP))
        yield cell


def test_training_goes_on_across_cells_and_a_drift_is_told_until_it_is_mended(cell):
    for steps in (3, 1, 70):
        assert_healthy(trained := cell(f"train({steps})"))
        assert trained.steps == steps
    assert_healthy(cell("model.module.bias.data += 1", rank=1))
    only(cell("train()"), "replica-divergence")
    assert_healthy(cell("1"))
    assert "earlier cell" in only(cell("train()"), "replica-divergence").message
    assert_healthy(cell("for p in model.parameters():\n    dist.broadcast(p.data, src=0)\ntrain()"))


def test_a_cell_that_repeats_its_epochs_is_not_held_against_the_one_before(cell):
    cell("data = torch.arange(256.).view(64, 4) / 99\nsampler = torch.utils.data.DistributedSampler(data)")
    loop = """
        for epoch in range(2):
            {}
            for batch in torch.utils.data.DataLoader(data, 8, sampler=sampler):
                model(batch).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    """
    for _ in range(3):
        assert_healthy(cell(loop.format("sampler.set_epoch(epoch)")))
    only(cell(loop.format("pass")), "stale-shuffle")


def test_an_exception_on_every_rank_costs_neither_variables_nor_wrappers(cell):
    failed = cell("kept = rank\ntrain()\nmissing")
    assert (only(failed, "exception").locations[0].line, failed.notes) == (3, ())
    assert values(cell("train()\nkept")) == [0, 1]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("if rank: dist.barrier()", "collective-mismatch"),
        ("train(2 + rank)", "collective-mismatch"),
        ("dist.all_reduce(torch.ones(10 + 5000 * rank))", "collective-mismatch"),
        ("dist.all_reduce(torch.ones(999)) if rank else dist.barrier()", "collective-mismatch"),
        ("dist.recv(torch.ones(1), 1 - rank)", "collective-mismatch"),
        ("1 / rank\ntrain()", "exception"),
        ("time.sleep(60 * rank)\ntrain()", "stall"),
    ],
)
def test_after_a_hang_the_ranks_keep_their_variables_and_are_told_what_to_make_anew(cell, source, kind):
    hung = cell(f"kept = rank\n{source}", timeout=2.5 if kind == "stall" else None)
    only(hung, kind)
    assert values(cell("total = torch.ones(1) + kept\ndist.all_reduce(total)\ntotal.item()")) == [3, 3]
    assert "Wrap its module again" in only(cell("old = model\ntrain()"), "exception").message
    assert_healthy(cell(hung.notes[-1].rpartition(": ")[2] + "\ntrain()"))


def test_after_ranks_took_unequal_steps_the_line_that_is_offered_makes_them_train_alike(cell):
    cell("""
        model = DistributedDataParallel(torch.nn.Linear(4, 1), find_unused_parameters=True)
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        train()
    """)
    hung = cell("if rank:\n    optimizer.step()\n    schedule.step()\n    train()")
    assert "rank 0's optimizer, schedule" in hung.notes[-1]
    assert_healthy(cell(hung.notes[-1].rpartition(": ")[2] + "\ntrain()\nschedule.step()\ntrain()"))
    first, second = values(cell("model.module.weight.tolist(), schedule.last_epoch, model.find_unused_parameters"))
    assert first == second == (first[0], 1, True)


def test_a_rank_that_died_is_named_with_its_variables_and_the_other_can_still_save(cell):
    died = only(cell("if rank: os._exit(3)\ntrain()"), "killed")
    assert (died.ranks, "model" in died.message, "--rank 0" in died.fix) == ((1,), True, True)
    assert only(cell("1"), "killed").ranks == (1,)
    assert cell("model.module.weight.shape", rank=0).ranks[0].value == (1, 4)


def test_a_rank_that_is_killed_while_idle_is_named_by_the_next_cell(cell):
    process = psutil.Process(values(cell("os.getpid()"))[0])
    process.kill()
    wait_for(lambda: is_gone(process))
    assert only(cell("train()"), "killed").ranks == (0,)


def test_of_the_notebook_and_a_rank_the_later_binding_counts(cell):
    cell.define("seen, lr = [], 1\ndef scaled(x): return lr * x, type(model).__name__")
    assert values(cell("seen.append(rank)\nscaled(2)")) == [(2, "DistributedDataParallel")] * 2
    cell.define("lr = 3")
    assert values(cell("seen, scaled(2)[0]")) == [([0], 6), ([1], 6)]
    cell.define("lr = 5")
    cell("lr = 3", rank=1)
    assert values(cell("scaled(1)[0]")) == [5, 3]


def test_a_submodule_that_the_notebook_imports_later_is_there(cell):
    cell.define("import xml")
    cell("xml;")
    cell.define("import xml.dom.pulldom")
    assert values(cell("xml.dom.pulldom.COMMENT")) == ["COMMENT"] * 2


def test_a_function_of_the_ranks_gets_what_the_notebook_defines_later(cell):
    cell("def read(): return later")
    cell.define("later = 7")
    assert values(cell("read()")) == [7, 7]
    cell.names["later"] = threading.Lock()
    kept = cell("read()")
    assert (values(kept), "later" in kept.notes[0]) == ([7, 7], True)
    cell.names["lock"] = threading.Lock()
    assert only(cell("lock"), "unpicklable").paths == ("lock",)


@pytest.mark.parametrize("has_a_hook", [False, True])
def test_an_optimizer_that_comes_later_holds_the_model_that_came_earlier(cell, has_a_hook):
    cell.names |= {"torch": torch, "nn": nn}
    hook = "def __getstate__(self): return vars(self)" if has_a_hook else "pass"
    cell.define(f"class Net(nn.Linear):\n    {hook}\nnet = Net(2, 1)\nsgd = torch.optim.SGD(net.parameters(), 1)")
    cell("net")
    assert values(cell("sgd.param_groups[0]['params'][0] is net.weight")) == [True, True]
    cell("del net, sgd")
    assert values(cell("sgd.param_groups[0]['params'][0] is net.weight")) == [True, True]


def test_instances_adopt_a_class_that_the_notebook_or_a_cell_redefines(cell):
    source = "class {}(torch.nn.Identity):\n    def forward(self, x): return super().forward(x) + {}\n"
    cell.define("import torch\n" + source.format("Theirs", 1))
    cell(source.format("Ours", 10) + "class Below(Ours): pass\nnet = torch.nn.Sequential(Theirs(), Ours(), Below())")
    cell.define(source.format("Theirs", 2))
    assert values(cell("net(0)")) == [22, 22]
    assert values(cell(source.format("Ours", 100) + "net(0)")) == [202, 202]
    assert type(values(cell("net[0]"))[0]) is cell.names["Theirs"]


def test_each_cell_lists_its_own_files_and_can_undo_them(cell, folder):
    (folder / "best.pt").write_text("mine")
    before = contents()
    saved = cell("torch.save(model.state_dict(), 'best.pt')", rank=0)
    assert not cell("torch.load('best.pt');").files
    logged = cell("open(f'{rank}.txt', 'w').close()")
    assert (len(saved.files.changed), len(logged.files.made)) == (1, 2)
    logged.undo()
    saved.undo()
    assert contents() == before


def test_a_value_that_cannot_be_pickled_is_shown_and_is_no_fault(cell, capsys):
    assert values(cell("print('hello')\n(x for x in ())")) == [None, None]
    assert re.search(r"1\] hello\n.*1\] <generator", capsys.readouterr().out)


def test_idle_ranks_do_no_work_and_end_when_they_are_closed(cell):
    processes = [psutil.Process(pid) for pid in values(cell("os.getpid()"))]
    time.sleep(0.5)
    ours = [process.threads()[:2] for process in processes]  # gloo's own thread wakes now and then
    time.sleep(1)
    assert [process.threads()[:2] for process in processes] == ours
    cell.ranks.close()
    assert all(map(is_gone, processes))
    with pytest.raises(ValueError, match="have ended"):
        cell("1")


@pytest.mark.parametrize(
    ("source", "rank", "words"), [("1 +", None, "not Python"), ("1", 2, "0 to 1"), (len, 0, "text")]
)
def test_a_wrong_call_is_refused_and_the_ranks_go_on(cell, source, rank, words):
    with pytest.raises(ValueError, match=words):
        cell(source, rank=rank)
    assert_healthy(cell("train()"))


@pytest.mark.parametrize("needing", ["x.cuda()", "torch.nn.SyncBatchNorm(1)(torch.ones(2, 1))"])
def test_a_cell_that_needs_cuda_says_what_to_type_and_nothing_runs_twice(folder, needing):
    if torch.cuda.is_available():
        pytest.skip("needs a machine with no GPU")
    with start(device="auto") as ranks:
        before = values(ranks.run("import os, torch\nx = torch.rand(1)\nos.getpid(), x.item()"))
        failed = ranks.run(f"with open(f'{{rank}}.txt', 'a') as file: file.write('.')\n{needing}")
        assert "%ddp_start -n 2 --device pretend" in only(failed, "exception").fix
        assert values(ranks.run("os.getpid(), x.item()")) == before
        assert_healthy(ranks.run(f"try: {needing}\nexcept Exception: pass"))
    assert (folder / "0.txt").read_text() == "."


def test_pretend_gpus_survive_a_deadlock(folder):
    with start(device="pretend") as ranks:
        (cell := Notebook(ranks)).names["base"] = torch.ones(1)
        assert values(cell("import torch.distributed as dist\nx = base.cuda()\nstr(x.device)")) == ["cuda:0", "cuda:1"]
        only(cell("if rank: dist.all_reduce(x)"), "collective-mismatch")
        cell.names["base"] += 1
        assert values(cell("x.copy_(base)\ndist.all_reduce(x)\nx.item()")) == [4, 4]


@pytest.mark.gpu
def test_ranks_on_gpus_recover_from_a_deadlock(folder):
    with start(device="cuda") as ranks:
        ranks.run("import torch, torch.distributed as dist\nx = torch.ones(1, device='cuda')")
        only(ranks.run("if rank: dist.all_reduce(x)"), "collective-mismatch")
        assert values(ranks.run("x.fill_(1)\ndist.all_reduce(x)\nx.item()")) == [2, 2]


def test_sharded_models_and_groups_are_named_after_a_deadlock(cell):
    cell("from torch.distributed.fsdp import fully_shard")
    cell("net = fully_shard(torch.nn.Linear(2, 2))\nown = dist.new_group()")
    assert "net (sharded model), own (ProcessGroup)" in cell("if rank: dist.barrier(own)").notes[-1]
    assert_healthy(cell("net = fully_shard(torch.nn.Linear(2, 2))\nnet(torch.randn(2, 2)).sum().backward()"))


def test_a_cell_that_makes_the_group_can_be_run_twice(cell):
    for _ in range(2):
        assert_healthy(cell("dist.init_process_group('gloo')\ntrain()"))


def test_ranks_on_nodes_take_variables_wait_between_cells_and_recover(folder):
    with start(nprocs=1, nodes=["env", "env"], master_addr="127.0.0.1") as ranks:
        (cell := Notebook(ranks)).define("base = 5")
        cell(SETUP)
        time.sleep(2.5)
        only(cell("if rank: dist.barrier()"), "collective-mismatch")
        assert len(cell("dist.barrier()\nopen(f'{base + rank}.txt', 'w').close()").files.made) == 2
