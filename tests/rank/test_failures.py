import atexit
import ctypes
import os
import re
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from trials import assert_healthy, only, run, sources


def test_the_first_failure_comes_first_and_lost_connections_are_folded():
    def train(rank):
        dist.barrier()
        if rank == 2:
            raise KeyError("caption")
        dist.all_reduce(torch.ones(1))

    trial = run(train, nprocs=3)
    finding = only(trial, "exception")
    assert (finding.ranks, sources(finding)) == ((2,), ['raise KeyError("caption")'])
    assert 'raise KeyError("caption")' in finding.traceback
    assert "_rank" not in finding.traceback.replace("test_the_first", "")
    assert "by peer" in finding.aftermath
    assert trial.ranks[2].exit_code == 1


def test_one_exception_on_every_rank_is_one_finding():
    assert only(run(lambda: 1 / 0, nprocs=3), "exception").ranks == (0, 1, 2)


def test_an_exception_behind_a_barrier_in_finally_is_found():
    def train(rank):
        try:
            if rank == 1:
                raise ValueError("bad shard")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()

    finding = only(run(train), "exception")
    assert finding.ranks == (1,)
    assert "bad shard" in finding.message
    assert sources(finding) == ['raise ValueError("bad shard")']


def test_an_exception_in_a_worker_points_into_the_dataset():
    class Broken(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            raise OSError("truncated image")

    finding = only(run(lambda: list(DataLoader(Broken(), num_workers=1)), nprocs=1), "exception")
    assert "truncated image" in finding.message
    assert sources(finding)[0] == 'raise OSError("truncated image")'


def test_errors_in_cleanup_stand_beside_the_real_failure():
    def close_logger():
        raise AttributeError("no logger")

    def train():
        atexit.register(close_logger)
        try:
            raise ValueError("the real one")
        finally:
            os.remove("/no/such/checkpoint")

    findings = run(train).findings
    assert [finding.severity for finding in findings] == ["error", "warning", "warning"]
    assert "the real one" in findings[0].message
    assert "FileNotFoundError" in findings[1].message
    assert "no logger" in findings[2].message


def test_an_exception_raised_in_place_of_another_is_the_failure():
    def train():
        try:
            {}["key"]
        except KeyError:
            raise ValueError("a clearer one")  # noqa: B904

    assert "a clearer one" in only(run(train), "exception").message


@pytest.mark.parametrize(
    ("die", "words", "code"),
    [
        (lambda: ctypes.string_at(0), "SIGSEGV", -signal.SIGSEGV),
        (lambda: os.abort(), "SIGABRT", -signal.SIGABRT),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL", -signal.SIGKILL),
        (lambda: os._exit(7), "code 7", 7),
        (lambda: sys.exit(3), "code 3", 3),
    ],
)
def test_a_rank_that_dies_is_named_with_its_signal_or_code(die, words, code):
    def train(rank):
        dist.barrier()
        if rank == 1:
            die()
        dist.barrier()

    trial = run(train)
    finding = only(trial, "killed")
    assert (finding.ranks, trial.ranks[1].exit_code) == ((1,), code)
    assert words in finding.message
    assert ("die()" if code in (3, -signal.SIGSEGV, -signal.SIGABRT) else "dist.barrier()") in sources(finding)


def test_an_exit_handler_that_we_run_outside_the_main_thread_is_not_blamed():
    def train():
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)  # as Lightning's does
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(1000)

    only(run(train, nprocs=1, timeout=1), "stall")


def test_at_the_time_limit_every_stack_is_reported_and_cleanup_runs():
    def train(rank):
        atexit.register(print, "exit handler ran")
        try:
            if rank == 1:
                time.sleep(1000)
            dist.barrier()
        finally:
            print("finally ran")

    trial = run(train, timeout=1.5)
    assert (trial.outcome, only(trial, "stall").ranks) == ("timed-out", (1,))
    assert [rank.stacks[0].frames[0].source for rank in trial.ranks] == ["dist.barrier()", "time.sleep(1000)"]
    assert all("finally ran\nexit handler ran" in rank.log for rank in trial.ranks)


def test_a_rank_that_holds_the_gil_still_shows_its_line_and_is_ended():
    def train(rank):
        if rank == 1:
            ctypes.PyDLL(None).system(b"sleep 1000")
        dist.barrier()

    trial = run(train, timeout=1.5)
    assert re.search("PyDLL", sources(only(trial, "stall"))[0])
    assert trial.ranks[1].exit_code == -signal.SIGKILL


def test_a_thread_that_never_ends_does_not_hold_up_the_result():
    trial = run(lambda: threading.Thread(target=time.sleep, args=(1000,), name="uploader").start())
    assert_healthy(trial)
    assert "'uploader' was still running" in trial.notes[0]


def test_input_is_explained():
    assert "no terminal" in only(run(lambda: input("Log in? ")), "exception").fix


def test_a_crash_shows_the_tensors_on_its_line_beside_a_peers():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.scale = torch.nn.Linear(3, 1), torch.ones(1, dtype=torch.float64)

        @property
        def never(self):
            raise SystemExit

        def forward(self, batch):
            return self.head(batch["x"]) * self.scale if batch else self.never

    def job(rank):
        rows = torch.ones(2, 3 + rank)
        Net()({"x": rows})
        torch.distributed.barrier()

    lines = [" ".join(line.split()) for line in only(run(job), "exception").message.splitlines()]
    assert lines[-4:-1] == [
        "self.head.weight float32[1, 3] on cpu",
        "batch['x'] float32[2, 4] on cpu",
        "self.scale float64[1] on cpu",
    ]
    assert lines[-1].endswith("float32[2, 4] on cpu rank 0: float32[2, 3] on cpu")
