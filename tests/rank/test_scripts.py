"""Scripts run as they are written: as modules, with torchrun's flags, or starting their own ranks."""

import subprocess
import sys
from pathlib import Path

import pytest
from trials import assert_healthy, only, run, sources

from ddp_notebook import _cli

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder")]

WORK = """\
import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp

def work(rank, size, results=None):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    dist.init_process_group("gloo", rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.randn(8, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    if rank == 1 and "crash" in sys.argv:
        raise KeyError("a planted fault")
    if rank == 1 and "hang" in sys.argv:
        dist.barrier()
    if results is not None:
        results.put(rank)
    if "hang" not in sys.argv:
        dist.destroy_process_group()

if __name__ == "__main__":
    print("before")
"""
LAUNCHES = {
    "spawn": "mp.spawn(work, args=(2,), nprocs=2)",
    "spawn and join": "context = mp.spawn(work, args=(2,), nprocs=2, join=False)\nwhile not context.join(): pass",
    "fork": "mp.start_processes(lambda rank: work(rank, 2), nprocs=2, start_method='fork')",
    "processes": "ranks = [mp.Process(target=work, args=(rank, 2)) for rank in range(2)]\n"
    "for rank in ranks: rank.start()\nfor rank in ranks: rank.join()\nassert not any(r.exitcode for r in ranks)",
    "a function as an argument": "def call(function, rank): function(rank, 2)\n"
    "ranks = [mp.get_context('fork').Process(target=call, args=(work, rank)) for rank in range(2)]\n"
    "for rank in ranks: rank.start()\nfor rank in ranks: rank.join()",
    "a queue": "results = mp.get_context('spawn').SimpleQueue()\nmp.spawn(work, args=(2, results), nprocs=2)\n"
    "assert {results.get(), results.get()} == {0, 1}",
}


def script(launch):
    Path("job.py").write_text(WORK + "".join(f"    {line}\n" for line in [*launch.splitlines(), "print('after')"]))
    return "job.py"


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_script_that_starts_its_own_ranks_runs_its_other_lines_once(launch):
    trial = run(script(LAUNCHES[launch]))
    assert_healthy(trial)
    assert trial.steps == 3
    assert "".join(rank.log for rank in trial.ranks).split() == ["before", "after"]


@pytest.mark.parametrize(
    ("fault", "kind", "line"),
    [("crash", "exception", 'raise KeyError("a planted fault")'), ("hang", "collective-mismatch", "dist.barrier()")],
)
def test_the_ranks_that_a_script_starts_are_watched(fault, kind, line):
    assert line in sources(only(run(script(LAUNCHES["spawn"]), fault), kind))


def test_steps_ends_the_ranks_that_a_script_starts():
    trial = run(script(LAUNCHES["spawn"]), steps=2)
    assert_healthy(trial)
    assert trial.steps == 2


def test_the_script_chooses_the_number_of_ranks_unless_the_user_has():
    job = script("mp.spawn(work, args=(3,), nprocs=3)")
    trial = run(job, nprocs=None)
    assert_healthy(trial)
    assert len(trial.ranks) == 3
    assert "starts 3" in only(run(job, nprocs=2), "rank-count").message


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ('if __name__ == "__main__":\n    size = 2\n    mp.spawn(show, nprocs=2)', "NameError"),
        ("size = 2\nmp.spawn(show, nprocs=2)", "Put this line under"),
    ],
)
def test_what_would_fail_in_a_spawned_process_fails_on_rank_0_too(ending, said):
    Path("job.py").write_text(f"import torch.multiprocessing as mp\ndef show(rank):\n    rank or print(size)\n{ending}")
    assert said in only(run("job.py"), "exception").message


def test_a_script_that_is_one_of_its_own_ranks_is_undecided():
    only(run(script("mp.Process(target=work, args=(1, 2)).start()\nwork(0, 2)")), "undecided")


HOGWILD = """\
import sys, torch, torch.multiprocessing as mp

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(int(sys.argv[2])):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

if __name__ == "__main__":
    child = mp.get_context(sys.argv[1]).Process(target=train, args=(torch.nn.Linear(4, 1).share_memory(),))
    child.start()
    child.join()
"""


@pytest.mark.parametrize(("method", "length", "steps"), [("fork", 4, None), ("fork", 10**9, 4), ("spawn", 10**9, 4)])
def test_steps_that_a_ranks_own_processes_take_are_counted_bounded_and_unwatched(method, length, steps):
    Path("job.py").write_text(HOGWILD)
    trial = run("job.py", method, length, steps=steps, nprocs=1, timeout=None)
    assert_healthy(trial)
    assert (trial.steps, len(trial.unwatched)) == (4, 1)


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_steps_ends_a_lightning_script_that_starts_its_own_ranks(strategy):
    Path("job.py").write_text(
        "import lightning\nfrom lightning.pytorch.demos.boring_classes import BoringModel\n"
        "if __name__ == '__main__':\n"
        f"    lightning.Trainer(max_epochs=999, accelerator='cpu', devices=2, strategy={strategy!r}).fit(BoringModel())"
    )
    trial = run("job.py", steps=3)
    assert_healthy(trial)
    assert trial.steps == 3


def test_a_script_may_spawn_twice():
    assert run(script("for _ in range(2): mp.spawn(work, args=(2,), nprocs=2)")).steps == 6


@pytest.fixture
def package(folder):
    Path("project").mkdir()
    Path("project/__init__.py").touch()
    Path("project/settings.py").write_text("RATE = 0.25\n")
    Path("project/train.py").write_text("import sys\nfrom .settings import RATE\nprint(RATE, *sys.argv[1:])\n")


@pytest.mark.usefixtures("package")
def test_a_command_line_for_torchrun_can_be_pasted(capsys):
    line = "--standalone --nnodes=1 --node_rank 0 --master_port 29501 --rdzv-backend=c10d --tee 3 --nproc-per-node 3"
    assert _cli.main(["run", *line.split(), "-m", "project.train", "-n"]) == 0
    assert capsys.readouterr().out.count("0.25 -n") == 3


@pytest.mark.usefixtures("package")
@pytest.mark.parametrize(("module", "said"), [("project", "no __main__.py"), ("project.trian", "no such module")])
def test_a_module_that_cannot_be_run_is_refused(module, said):
    with pytest.raises(ValueError, match=said):
        run(f"-m {module}")


@pytest.mark.usefixtures("package")
def test_a_module_can_be_recorded():
    command = [sys.executable, "-m", "ddp_notebook", "--folder", "records", "-m", "project.train", "fast"]
    assert "0.25 fast" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_module_may_make_an_accelerator_when_it_is_imported(monkeypatch):
    Path("on_import.py").write_text(
        "from accelerate import Accelerator\naccelerator = Accelerator(cpu=True)\n"
        "def size():\n    return accelerator.num_processes\n"
    )
    code = "import ddp_notebook, on_import; print([rank.value for rank in ddp_notebook.trial(on_import.size).ranks])"
    assert "[2, 2]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
