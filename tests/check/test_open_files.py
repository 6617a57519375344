"""Whatever a hook does to what the kernel has open, the kernel sees none of it."""

import contextlib
import fcntl
import mmap
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import sys

import check_objects as c
import h5py
import numpy
import pytest
from real_transports import check

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def assert_unharmed(folder, held, action):
    # Reading a file here would release SQLite's locks on it, so another process compares.
    def digest():
        return subprocess.run(["cksum", *sorted(os.listdir(folder))], cwd=folder, capture_output=True).stdout

    before = digest()
    report = check(c.Acting(held=held, action=action), ["pickle", "deepcopy"])
    assert not report.findings, report
    assert digest() == before


ACTIONS = {
    "close": lambda database: database.close(),
    "commit": lambda database: database.commit(),
    "roll back": lambda database: database.rollback(),
    "write and close": lambda database: (database.execute("delete from runs"), database.commit(), database.close()),
}


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("journal", ["wal", "delete"])
@pytest.mark.parametrize("padding", [0, 17 << 20], ids=["small", "large"])
def test_a_database_keeps_its_rows_and_its_open_transaction(tmp_path, journal, action, padding):
    database = sqlite3.connect(tmp_path / "runs.db")
    database.executescript(
        f"pragma synchronous=off; pragma journal_mode={journal}; create table padding as select zeroblob({padding});"
        "create table runs(loss); insert into runs values (1);"
    )
    database.execute("insert into runs values (2)")
    assert_unharmed(tmp_path, database, ACTIONS[action])
    database.commit()
    database.close()
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as again:
        assert again.execute("select * from runs").fetchall() == [(1,), (2,)]


@pytest.mark.parametrize("mode", ["ab", "a+b", "r+b", "w+b"])
@pytest.mark.parametrize("size", [10, 20 << 20])
def test_a_flush_succeeds_and_writes_nothing(tmp_path, mode, size):
    (tmp_path / "rows").touch()
    with open(tmp_path / "rows", mode) as file:
        file.truncate(size)
        file.write(b"ROW")
        assert_unharmed(tmp_path, file, lambda file: file.flush())
    assert (tmp_path / "rows").read_bytes().count(b"ROW") == 1


def test_a_mapped_file_can_be_read_and_stays_as_it_was(tmp_path):
    rows = numpy.memmap(tmp_path / "rows", mode="w+", shape=4)
    rows[:] = 7

    def overwrite(rows):
        assert rows[0] == 7
        rows[:] = 1
        rows.flush()

    assert_unharmed(tmp_path, rows, overwrite)


def test_an_hdf5_file_is_not_closed_on_disk(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = [1, 2]
        assert_unharmed(tmp_path, file, lambda file: (file.create_group("more"), file.close()))


def test_shared_memory_and_locks_stay_as_they_were(tmp_path):
    counter, memory = multiprocessing.Value("i", 3), mmap.mmap(-1, 4)
    with open(tmp_path / "lock", "w") as locked, open(tmp_path / "lock") as rival:
        fcntl.flock(locked, fcntl.LOCK_EX)

        def meddle(_):
            counter.get_lock().acquire()
            counter.value, memory[0] = 9, 9
            fcntl.flock(locked, fcntl.LOCK_UN)

        assert_unharmed(tmp_path, None, meddle)
        with pytest.raises(BlockingIOError):
            fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert counter.get_lock().acquire(block=False)
    assert (counter.value, memory[0]) == (3, 0)


def test_a_connection_hears_no_goodbye_and_loses_no_message():
    near, far = socket.socketpair()
    with near, far:
        far.sendall(b"kept")
        leave = c.Acting(held=near, action=lambda near: (near.sendall(b"bye"), near.recv(9), near.shutdown(0)))
        assert not check(leave).findings
        near.sendall(b"hello")
        assert (far.recv(9), near.recv(9)) == (b"hello", b"kept")


def test_a_hook_that_needs_an_answer_is_undecided_and_not_blamed():
    near, far = multiprocessing.Pipe()
    with near, far:
        (finding,) = check(c.Acting(held=near, action=lambda near: (near.send("state?"), near.recv()))).findings
        assert (finding.kind, far.poll()) == ("undecided", False)


def test_a_managers_proxy_is_still_copied():
    with multiprocessing.get_context("spawn").Manager() as manager:
        shared = manager.dict(a=1)
        assert shared["a"] == 1
        assert check([shared], ["spawn", "pickle", "deepcopy"]).ok
        assert shared["a"] == 1


INTERRUPTED = """
import importlib.abc, signal, sys, ddp_notebook as dn

class Interrupting(importlib.abc.MetaPathFinder):
    def find_spec(self, name, *rest):
        if name == sys.argv[1]:
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupting())
try:
    dn.check([1])
except KeyboardInterrupt:
    print(dn.check([1], transport="all").ok)
"""


@pytest.mark.parametrize("module", ["yaml.dumper", "psutil._psposix", "ddp_notebook._check.advice"])
def test_an_interrupt_during_the_first_checks_imports_arrives_and_breaks_no_later_check(module):
    assert subprocess.run([sys.executable, "-c", INTERRUPTED, module], capture_output=True).stdout == b"True\n"
