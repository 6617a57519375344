import os
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from trials import is_gone, run, values

pytestmark = pytest.mark.slow

# In a process of its own, with its own temporary folder, so that other tests' doings are not counted.
REPEATED = """
    import os, sys, tempfile, psutil, torch, torch.distributed as dist, ddp_notebook as dn

    def train(rank, fails):
        dist.barrier()
        if fails:
            batches = iter(torch.utils.data.DataLoader(torch.ones(4), num_workers=1))
            next(batches)
            os._exit(1)

    def census():
        me = psutil.Process()
        parents = {each.pid: each.info["ppid"] for each in psutil.process_iter(["ppid"])}
        lasting = (c for c in me.children(recursive=True) if parents.get(c.pid) == me.pid or c.pid in parents.values())
        family = [me, *lasting]
        return len(family), sum(each.num_fds() for each in family), me.num_threads(), os.listdir(tempfile.gettempdir())

    dn.trial(train, args=(True,), device="cpu")
    first = census()
    for number in range(int(sys.argv[1])):
        assert dn.trial(train, args=(number % 10 == 0,), device="cpu").ok == (number % 10 != 0)
    assert census() == first, (census(), first)
"""


def test_many_trials_leave_no_more_behind_than_one(tmp_path_factory):
    count = os.environ.get("DDP_NOTEBOOK_REPEATS", "20")
    command = [sys.executable, "-c", textwrap.dedent(REPEATED), count]
    private = {"TMPDIR": str(tmp_path_factory.mktemp("t"))}
    done = subprocess.run(command, env=os.environ | private, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_workers_send_their_batches_from_as_long_a_temporary_folder_as_without_a_trial(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    (folder := folder / ("x" * (74 - len(str(folder))))).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    assert values(run(lambda: len(list(DataLoader(torch.ones(4), num_workers=1))), timeout=20)) == [4, 4]


def test_a_child_in_a_session_of_its_own_ends_with_the_trial():
    pids = values(run(lambda: subprocess.Popen(["sleep", "1000"], start_new_session=True).pid))
    assert not any(psutil.pid_exists(pid) and not is_gone(psutil.Process(pid)) for pid in pids)


def test_a_template_that_died_is_replaced():
    template = psutil.Process(values(run(lambda: psutil.Process().parent().ppid()))[0])
    template.kill()
    template.wait(10)
    assert values(run(lambda rank: rank)) == [0, 1]
