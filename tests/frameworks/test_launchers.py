"""Programs that something stands around: a launcher, accelerate, or a spawn of their own."""

from pathlib import Path

import pytest
import torch
from trials import assert_healthy, only, run, values

import ddp_notebook

# It is compiled under a library's file name, and does what Hydra does around a program.
LAUNCHER = """\
import os, sysconfig
exec(compile('''
def launch(main):
    open("settings.yaml", "w").close()
    try:
        main()
    except Exception:
        raise SystemExit(3)
''', os.path.join(sysconfig.get_path("purelib"), "launcher.py"), "exec"))
"""
ONE_FOR_EACH_GPU = """\
import os, torch, torch.distributed as dist

def work(rank, size):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29611")
    dist.init_process_group("gloo", rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank)
    for _ in range(2):
        model(torch.ones(1)).backward()
        optimizer.step()

if __name__ == "__main__":
    size = {}
    torch.multiprocessing.spawn(work, (size,), nprocs=size)
"""


def test_exception_behind_a_launchers_exit_is_the_finding(folder):
    Path("job.py").write_text(LAUNCHER + "def main():\n    {}['missing']\nlaunch(main)\n")
    trial = run("job.py")
    assert only(trial, "exception").locations[0].source == "{}['missing']"
    assert [rank.exit_code for rank in trial.ranks] == [3, 3]


def test_settings_that_a_launcher_saves_are_no_race(folder):
    Path("job.py").write_text(LAUNCHER + "launch(lambda: None)\n")
    assert_healthy(run("job.py"))


def test_model_that_the_notebook_prepared_is_wrapped_in_the_ranks():
    model = torch.nn.Linear(1, 1)
    model._is_accelerate_prepared = True

    def prepare():
        import accelerate

        accelerator = accelerate.Accelerator()
        wrapped = accelerator.prepare(model)
        return type(wrapped).__name__, accelerator.prepare(wrapped) is wrapped

    assert values(run(prepare)) == [("DistributedDataParallel", True)] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")
@pytest.mark.parametrize("module", ["cuda", "accelerator"])
def test_script_that_starts_a_rank_for_each_gpu_gets_two(module, folder):
    Path("job.py").write_text(
        ONE_FOR_EACH_GPU.format(f"torch.{module}.device_count() if torch.{module}.is_available() else 1")
    )
    trial = ddp_notebook.trial("job.py")
    assert (len(trial.ranks), trial.device) == (2, "pretend")
    only(trial, "replica-divergence")


def test_script_that_starts_one_rank_is_not_simply_green(folder):
    Path("job.py").write_text(ONE_FOR_EACH_GPU.format(1))
    assert "only one rank" in ddp_notebook.trial("job.py", device="cpu").unwatched[0]


@pytest.mark.kernel
def test_script_that_spawns_is_reproduced(folder, capsys):
    Path("job.py").write_text(ONE_FOR_EACH_GPU.format(2))
    ddp_notebook.reproduce(ddp_notebook.trial("job.py", device="cpu"), "bug", verify=True)
    assert "Verified" in capsys.readouterr().out
