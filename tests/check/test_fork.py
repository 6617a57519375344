"""Each verdict is held against what a really forked child meets."""

import concurrent.futures
import multiprocessing
import sqlite3
import subprocess
import sys
import threading

import check_objects as c
import h5py
import pytest
from real_transports import check

pytestmark = pytest.mark.slow

THREADED = """
import multiprocessing, torch, ddp_notebook as dn

def both():
    child = multiprocessing.get_context("fork").Process(target=lambda: torch.ones(1 << 20).add_(1))
    child.start()
    child.join(3)
    hung = child.is_alive()
    child.kill()
    print(hung, [finding.kind for finding in dn.check([], transport="fork").findings] == ["torch-threads"])

torch.set_num_threads(2)
both()
torch.ones(1 << 20).add_(1)
both()
"""


def verdicts(obj):
    """Without the one about torch's threads, which depends on the tests that ran before."""
    found = check(obj, "fork").findings
    return [(f.kind, f.severity, f.paths[0]) for f in found if f.kind != "torch-threads"]


def holds_in_a_child(condition):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not condition()))
    child.start()
    child.join()
    return child.exitcode == 0


def test_lambdas_local_classes_and_free_locks_are_fine():
    class Local:
        pass

    guard = threading.Lock()
    assert verdicts([lambda: 1, Local(), guard]) == []
    assert holds_in_a_child(lambda: guard.acquire(timeout=0.1))


def test_a_held_lock_is_an_error():
    with (guard := threading.Lock()):
        assert verdicts(c.Box(guard=guard)) == [("held-lock", "error", "obj.guard")]
        assert not holds_in_a_child(lambda: guard.acquire(timeout=0.1))


def test_a_thread_pool_is_a_warning_once_it_has_started():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def works():
            return not concurrent.futures.wait([pool.submit(int)], timeout=1).not_done

        assert (verdicts(c.Box(pool=pool)), holds_in_a_child(works)) == ([], True)
        pool.submit(int).result()
        assert verdicts(c.Box(pool=pool)) == [("started-threads", "warning", "obj.pool")]
        assert not holds_in_a_child(works)


def test_an_open_file_is_a_warning_since_a_child_moves_its_position(tmp_path):
    (tmp_path / "rows").write_text("abc")
    with open(tmp_path / "rows", "rb", buffering=0) as file:
        assert verdicts(c.Box(file=file)) == [("shared-handle", "warning", "obj.file")]
        assert file.tell() == 0
        assert holds_in_a_child(lambda: file.read(1) == b"a")
        assert file.tell() == 1


@pytest.mark.parametrize("open_handle", [sqlite3.connect, lambda path: h5py.File(path, "w")], ids=["sqlite", "hdf5"])
def test_a_handle_is_a_warning_until_it_is_closed(open_handle, tmp_path):
    data = c.Box(handle=open_handle(tmp_path / "data"))
    assert verdicts(data) == [("shared-handle", "warning", "obj.handle")]
    data.handle.close()
    assert verdicts(data) == []


def test_torchs_own_threads_are_a_warning_exactly_when_a_child_hangs():
    output = subprocess.run([sys.executable, "-c", THREADED], capture_output=True, text=True, check=True).stdout
    before, after = (line.split() for line in output.splitlines())
    assert before == ["False", "False"]
    assert after[0] == after[1]
