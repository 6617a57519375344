"""What follows a smoke test's training starts no program, and reaches no other machine."""

import ctypes
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from guarding import needs_the_filter
from torch.utils.data import DataLoader, DistributedSampler
from trials import assert_healthy, replica, run

pytestmark = pytest.mark.usefixtures("folder")
slow = pytest.mark.slow
SUBMIT = "expr 6 '*' 7000"


def job(rank, after):
    model, optimizer = replica()
    rows = torch.arange(4000.0).sin().reshape(1000, 4)
    print("before", subprocess.check_output(["echo", "training"], text=True), flush=True)
    for batch in DataLoader(rows, 8, sampler=DistributedSampler(rows)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    if rank == 0:
        after()
    torch.distributed.barrier()
    return "went on"


def smoke(after, **options):
    trial = run(lambda rank: job(rank, after), steps=2, **options)
    assert_healthy(trial)
    assert "before training" in trial.ranks[0].log
    return trial


def by_a_shell():
    os.system(SUBMIT)


def by_subprocess():
    try:
        subprocess.run(SUBMIT, shell=True, check=True)
    except Exception:
        subprocess.run(SUBMIT, shell=True, check=True)


def from_a_thread():
    (thread := threading.Thread(target=by_a_shell)).start()
    thread.join()


def from_native_code():
    assert not ctypes.CDLL(None).system(SUBMIT.encode())


def from_a_child():
    (child := multiprocessing.get_context("fork").Process(target=by_subprocess)).start()
    child.join()


@pytest.mark.parametrize(
    "after",
    [
        by_a_shell,
        pytest.param(from_native_code, marks=needs_the_filter),
        *(pytest.param(each, marks=slow) for each in (by_subprocess, from_a_thread, from_a_child)),
    ],
)
def test_no_program_is_started_and_a_note_gives_the_line(after):
    trial = smoke(after)
    assert "42000" not in trial.ranks[0].log
    (note,) = (note for note in trial.notes if "was about to start" in note)
    assert after is from_a_child or "test_after_training.py, line" in note
    assert (trial.steps, trial.ranks[0].value) == (2, None)


class ReadByAProgram:
    def __len__(self):
        return 99

    def __getitem__(self, index):
        return int(subprocess.check_output(["sh", "-c", f"expr {index} + 1"]))


@slow
@pytest.mark.parametrize("workers", [0, 1])
def test_reading_data_may_start_programs(workers):
    trial = smoke(lambda: print(list(DataLoader(ReadByAProgram(), 2, num_workers=workers))))
    assert trial.ranks[0].value == "went on"
    assert "99" in trial.ranks[0].log


@slow
def test_spawned_workers_may_start():
    trial = smoke(lambda: print(list(DataLoader(range(99), 2, num_workers=1, multiprocessing_context="spawn"))))
    assert trial.ranks[0].value == "went on"


@slow
def test_a_server_on_this_machine_is_reached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        assert smoke(lambda: socket.create_connection(address).close()).ranks[0].value == "went on"


# In a network of its own, with nothing but loopback, so that no packet could leave even if the guard failed.
UPLOADS = """
import ctypes, socket, struct, sys
import ddp_notebook as dn
from ddp_notebook._internals import seccomp
from test_after_training import job

def by_address():
    socket.socket().connect(("192.0.2.1", 80))

def by_name():
    socket.create_connection(("uploads.invalid", 80))

def natively():
    link, address = socket.socket(), struct.pack("H", socket.AF_INET) + bytes([0, 80, 192, 0, 2, 1]) + bytes(8)
    assert not ctypes.CDLL(None).connect(link.fileno(), address, 16)

for upload in (by_address, by_name, natively)[: 3 if seccomp.prepare() else 2]:
    trial = dn.trial(lambda rank: job(rank, upload), steps=2, device="cpu", timeout=60)
    assert trial.ok and any("was about to connect to" in note for note in trial.notes), trial
"""


@slow
def test_no_other_machine_is_reached():
    namespace = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace of its own")
    Path("uploads.py").write_text(UPLOADS)
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run([*namespace, sys.executable, "uploads.py"], env=os.environ | {"PYTHONPATH": path}, check=True)
