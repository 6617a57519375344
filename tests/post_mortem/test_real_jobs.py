"""Jobs that plain torch runs here, explained from their processes, their logs and their dumps."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from trials import wait_for

import ddp_notebook as dn
from ddp_notebook._post_mortem import attaching, processes, py_spy

pytestmark = pytest.mark.slow

SPAWNED = """\
import os, pathlib, time, torch, torch.distributed as dist, torch.multiprocessing as mp
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 1
    def __getitem__(self, index): reach("hang 1"); time.sleep(600)
def reach(name): pathlib.Path(name).touch()
def main(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
    stop = torch.zeros(1)
    while not stop:
        reach(f"healthy {rank}")
        time.sleep(0.2 * (rank == 0))
        stop += os.path.exists("go on")
        dist.all_reduce(stop)
    if rank == 1:
        next(iter(torch.utils.data.DataLoader(Slow(), num_workers=1)))
    reach(f"hang {rank}")
    dist.barrier()
mp.start_processes(main, nprocs=3, start_method="fork")
"""
TIMES_OUT = """\
import datetime, os, pathlib, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=20))
def dump():
    pathlib.Path(f"dumps/trace_{dist.get_rank()}.json").write_bytes(torch._C._distributed_c10d._dump_fr_trace_json())
dist.all_reduce(torch.ones(4), group=group)
if dist.get_rank() == 1:
    dump(); time.sleep(600)
try:
    while not os.path.exists("dumps/trace_1.json"): time.sleep(0.1)
    dist.all_reduce(torch.ones(4), group=group)
finally:
    dump()
"""


@contextlib.contextmanager
def running(*words, **variables):
    with open("job.log", "w") as log:
        job = psutil.Popen([sys.executable, *words], stdout=log, stderr=log, env=os.environ | variables)
    try:
        yield job
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*job.children(recursive=True), job):
                process.kill()
        job.wait()


def gist(trial):
    (finding,) = trial.findings
    return finding.kind, finding.ranks, [place.line for place in finding.locations]


def test_attach_tells_progress_from_a_hang_and_leaves_the_job_running(folder):
    Path("job.py").write_text(SPAWNED)
    with running("job.py") as job:
        wait_for(lambda: len(list(folder.glob("healthy *"))) == 3, 200)
        assert gist(dn.attach(job.pid)) == ("undecided", (), [])
        Path("go on").touch()
        wait_for(lambda: len(list(folder.glob("hang *"))) == 3, 200)
        worker = next(child for rank in job.children() for child in rank.children())
        wait_for(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in (worker, *job.children())))
        trial = dn.attach(worker.pid)
        assert gist(trial) == ("stall", (1,), [4, 17, 15, 18])
        assert "DataLoader worker" in trial.findings[0].message
        assert [rank.state for rank in trial.ranks] == ["waiting", "running", "waiting"]
        assert "ranks 0, 2:\n" in str(trial).partition("Stacks")[2]
        assert all(each.status() != psutil.STATUS_STOPPED for each in job.children(recursive=True))


@pytest.mark.skipif("not hasattr(__import__('torch')._C._distributed_c10d, '_dump_fr_trace_json')")
def test_a_gloo_timeout_is_explained_alike_from_the_log_and_from_the_dumps(folder):
    Path("job.py").write_text(TIMES_OUT)
    os.mkdir("dumps")
    launcher = "-m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    with running(*launcher.split(), "--nproc-per-node=2", "--tee=3", "job.py", TORCH_FR_BUFFER_SIZE="9") as job:
        job.wait()
    assert gist(dn.load("job.log")) == ("stall", (1,), [11])
    assert gist(dn.load("dumps"))[:2] == ("stall", (1,))


def test_ranks_are_found_from_any_of_them_and_two_jobs_are_kept_apart():
    def start(port, rank):
        variables = {"MASTER_PORT": port, "RANK": str(4 + rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "8"}
        variables["LOCAL_WORLD_SIZE"] = "3"
        command = [sys.executable, "-c", "print(flush=True); input()"]
        return subprocess.Popen(command, env=variables | {"TORCHELASTIC_RUN_ID": "x"}, stdin=-1, stdout=-1)

    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(start(port, rank)) for port in ("1", "2") for rank in range(2)]
        for rank in ranks:
            rank.stdout.readline()
        found = processes.find(ranks[3].pid)
        assert ({rank: each.pid for rank, each in found.ranks.items()}, found.size) == (
            {4: ranks[2].pid, 5: ranks[3].pid},
            8,
        )
        trial = dn.attach(ranks[0].pid)
        assert [finding.kind for finding in trial.findings] == ["undecided"]
        assert "no stack of ranks 0-3, 7" in trial.notes[0]
        assert trial.ranks[6].state == "finished"


def test_a_rank_that_spins_at_one_line_waits_only_if_it_has_a_gpu():
    spinning = attaching._StackSample([py_spy.SpiedThread([py_spy.SpiedFrame("main", "train.py", 9)], active=True)], 0)
    assert attaching._held_in([spinning] * 4, "", has_gpu=True)
    assert not attaching._held_in([spinning] * 4, "backward", has_gpu=False)


def test_what_cannot_be_attached_to_is_named_with_the_way_out(monkeypatch, tmp_path):
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={}) as other,
        pytest.raises(ValueError, match="not a rank"),
    ):
        dn.attach(other.pid)
    with pytest.raises(ValueError, match="No process"):
        dn.attach(other.pid)
    with pytest.raises(ValueError, match="process id"):
        dn.attach("torchrun")
    (refusing := tmp_path / "py-spy").write_text("#!/bin/sh\necho 'Permission Denied: Try running again' >&2; exit 1")
    refusing.chmod(0o755)
    monkeypatch.setattr("shutil.which", lambda *args, **kwargs: str(refusing))
    with pytest.raises(ValueError, match=r"sudo env .* ddp-notebook attach"):
        py_spy.threads(os.getpid())
    monkeypatch.setattr("shutil.which", lambda *args, **kwargs: None)
    with pytest.raises(ValueError, match=r"ddp-notebook\[attach\]"):
        py_spy.threads(os.getpid())
