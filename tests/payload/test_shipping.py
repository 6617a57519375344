"""Sending an object to the ranks, and getting one back, leaves the original as it was."""

import gc
import os
import pickle
import shutil
import signal
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from trials import is_gone, only, run, values, wait_for

import ddp_notebook as dn
from ddp_notebook._api.trial import cell_target

pytestmark = pytest.mark.usefixtures("folder")


class Careless:
    def __init__(self):
        self.parts, self.log = {"lock": threading.Lock(), "weights": torch.ones(2**17)}, open("log.txt", "w")  # noqa: SIM115

    def __getstate__(self):
        del self.parts["lock"]
        self.log.write("closing")
        self.log.close()
        Path("kept.txt").unlink()
        return {"parts": self.parts}


def test_a_getstate_reaches_neither_its_object_nor_its_files():
    Path("kept.txt").write_text("real")
    careless = Careless()
    assert values(run(lambda copy: copy.parts["weights"].sum().item(), careless)) == [2**17] * 2
    with careless.log as log:
        log.write("mine")
    assert "lock" in careless.parts
    assert (Path("log.txt").read_text(), Path("kept.txt").read_text()) == ("mine", "real")


class OwnsFolder:
    def __init__(self):
        self.folder = tempfile.mkdtemp(dir=".")

    def __del__(self):
        shutil.rmtree(self.folder, ignore_errors=True)


def test_no_copy_cleans_up_after_the_original_which_still_does():
    def job(owners):
        owners.pop()
        gc.collect()
        return owners

    owners = [OwnsFolder(), OwnsFolder()]
    assert run(job, owners).ok
    gc.collect()
    assert len(os.listdir()) == 2
    del owners
    assert not os.listdir()


def test_a_rank_that_writes_to_a_large_tensor_changes_only_its_own():
    def job(tensor, rank):
        tensor[0] += rank + 1
        torch.distributed.barrier()
        return tensor.resize_(2**21)[0].item()

    tensor = torch.zeros(2**20)
    assert values(run(job, tensor)) == [1, 2]
    assert not tensor.any()


@pytest.mark.parametrize(
    "look", [dn.check, lambda m: run(m, torch.ones(4, 4)), lambda m: dn.compare(m, (torch.eye(4),))]
)
def test_a_result_keeps_no_model_alive_and_can_be_pickled(look):
    model = torch.nn.Linear(4, 1)
    alive, result = weakref.ref(model), look(model)
    del model
    gc.collect()
    assert alive() is None
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_a_result_with_a_value_that_plain_pickle_refuses_can_be_pickled():
    assert pickle.loads(pickle.dumps(run(lambda: lambda: 5))).ranks[0].value() == 5


def test_a_ranks_subprocess_ends_when_the_supervisor_is_killed():
    def job():
        Path("pid").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pause()

    only(run(job, nprocs=1), "node")
    pid = int(Path("pid").read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)), seconds=5)


def test_a_cell_that_makes_its_own_object_is_not_refused_for_an_older_one():
    namespace = {"__name__": "__main__", "guard": threading.Lock()}
    exec("def describe():\n    return guard", namespace)
    assert values(run(cell_target("guard = 3\ndescribe()", namespace))) == [3, 3]


def test_a_very_long_sum_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match="nested too deeply"):
        cell_target(" + ".join(["1"] * 5000), {})


@pytest.mark.parametrize("look", [run, dn.compare])
def test_a_deleted_working_directory_is_named(folder, look):
    folder.rmdir()
    with pytest.raises(ValueError, match="working directory has been deleted"):
        look(lambda: None)


def test_a_check_needs_no_working_directory(folder):
    folder.rmdir()
    assert [finding.paths for finding in dn.check([threading.Lock()]).findings] == [("obj[0]",)]


def test_a_class_that_its_library_has_renamed_is_sent_with_its_members():
    namespace = {"__name__": "__main__"}
    exec("from torch.nn.attention import SDPBackend\nchosen = SDPBackend.MATH", namespace)
    assert values(run(cell_target("chosen == SDPBackend.MATH", namespace))) == [True, True]
