"""`nnodes`: one machine plays several."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from trials import assert_healthy, only, run, sources, values

import ddp_notebook as dn
from ddp_notebook import _cli

pytestmark = pytest.mark.usefixtures("folder")
PLACES = """\
import os
names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE")
print("at", *(os.environ[name] for name in names))
"""


def test_a_pasted_line_gives_each_rank_the_variables_of_its_machine(capsys):
    Path("train.py").write_text(PLACES)
    line = "--nnodes=1:2 --node_rank 1 --master_addr 127.0.0.1 --nproc-per-node 2 --json saved.json train.py"
    assert _cli.main(["run", *line.split()]) == 0
    saved = dn.load("saved.json")
    assert [rank.log.strip() for rank in saved.ranks] == [f"at {r} {r % 2} {r // 2} 4 2 2" for r in range(4)]
    assert saved.nnodes == 2
    assert [rank.node[:6] for rank in saved.ranks] == ["node 0", "node 0", "node 1", "node 1"]


def on_its_gpu(rank, local_rank, by):
    index = {"rank": rank, "local_rank": local_rank}[by]
    model = DistributedDataParallel(nn.Linear(4, 1).cuda(), device_ids=[index])
    model(torch.randn(2, 4).cuda()).sum().backward()
    return torch.cuda.device_count(), str(next(model.parameters()).device)


def test_each_machine_has_gpus_of_its_own():
    trial = run(on_its_gpu, "local_rank", nnodes=2, device="auto")
    assert values(trial) == [(2, "cuda:0"), (2, "cuda:1")] * 2
    assert_healthy(trial)


def test_the_global_rank_is_no_gpu_of_the_second_machine():
    finding = only(run(on_its_gpu, "rank", nprocs=1, nnodes=2, device="pretend"), "wrong-device")
    assert finding.ranks == (1,)
    assert "LOCAL_RANK" in finding.fix
    assert "model(" in sources(finding)[0]
    assert only(run(lambda rank: torch.cuda.set_device(rank), nnodes=2, device="pretend"), "wrong-device").ranks[0] > 1


def download(local_rank, everyone):
    if everyone or not local_rank:
        Path("data.txt").write_text("rows")
    dist.barrier()


def test_a_file_that_each_machine_makes_for_itself_is_no_race():
    assert_healthy(run(download, False, nnodes=2))
    only(run(download, True, nnodes=2), "file-race")


def test_live_ranks_play_machines_too():
    with dn.start(1, "cpu", nnodes=2) as ranks:
        assert values(ranks.run("rank, local_rank")) == [(0, 0), (1, 0)]


def test_a_script_that_starts_its_own_ranks_is_refused():
    Path("train.py").write_text(
        "import torch\ndef work(rank): pass\nif __name__ == '__main__': torch.multiprocessing.spawn(work, nprocs=2)"
    )
    assert "nnodes" in only(run("train.py", nprocs=None, nnodes=2), "rank-count").fix


@pytest.mark.parametrize(
    "options", [{"nnodes": 0}, {"nnodes": "2"}, {"nnodes": 2, "strategy": "dp"}, {"nnodes": 2, "nodes": ["env"]}]
)
def test_a_wrong_number_of_machines_is_refused(options):
    with pytest.raises(ValueError, match="nnodes"):
        dn.trial(print, **options)


def test_more_machines_than_fit_are_refused():
    with pytest.raises(ValueError, match="smaller nnodes"):
        dn.trial(print, nnodes=10**6)


@pytest.mark.slow
def test_a_reproduction_plays_the_machines():
    Path("train.py").write_text("import os\nassert os.environ['RANK'] == os.environ['LOCAL_RANK'], 'a second machine'")
    dn.reproduce(run("train.py", nprocs=1, nnodes=2), "report")
    (script,) = Path("report").rglob("repro_ranks.py")
    variables = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "INIT_METHOD": Path("meet").absolute().as_uri()}
    command = [sys.executable, script.name]
    with subprocess.Popen(command, cwd=script.parent, env=os.environ | variables | {"RANK": "0"}):
        second = subprocess.run(command, cwd=script.parent, env=os.environ | variables, capture_output=True, text=True)
    assert "AssertionError: a second machine" in second.stderr


@pytest.mark.slow
def test_the_frameworks_know_the_machines():
    lightning, accelerate = pytest.importorskip("lightning"), pytest.importorskip("accelerate")

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, batch):
            print("node", self.trainer.node_rank, "of", self.trainer.num_nodes, self.device)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(**options):
        trainer = lightning.Trainer(max_steps=1, barebones=True, **options)
        return trainer.fit, Net(), torch.utils.data.DataLoader(torch.randn(8, 4))

    def fit_inside(nodes):
        method, *args = fit(accelerator="gpu", devices=1, num_nodes=nodes, strategy="ddp")
        method(*args)

    def place():
        state = accelerate.Accelerator()
        return state.process_index, state.local_process_index, state.is_local_main_process, str(state.device)

    options = {"nprocs": 1, "nnodes": 2, "device": "pretend"}
    for trial in (run(*fit(), **options), run(fit_inside, 2, **options)):
        assert trial.ok, str(trial)
        assert all(f"node {rank.rank} of 2 cuda:0" in rank.log for rank in trial.ranks)
    assert "nnodes=3" in only(run(fit_inside, 3, **options), "exception").fix
    assert values(run(place, **options)) == [(0, 0, True, "cuda:0"), (1, 0, True, "cuda:0")]
