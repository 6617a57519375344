"""A script's DataLoader workers start as they would without a trial, which from Python 3.14 is by a fork server."""

import sys
from pathlib import Path

import pytest
from trials import only, run

pytestmark = pytest.mark.slow
SCRIPT = """
import multiprocessing, threading, torch

class Rows(list):
    pass

if __name__ == "__main__":
    assert multiprocessing.get_start_method(allow_none=True) is None
    if {is_older}:
        multiprocessing.set_start_method("forkserver")
    (rows := Rows(range(4))).held = {held}
    print(sum(torch.utils.data.DataLoader(rows, num_workers=1)).item())
"""


def load(held):
    Path("train.py").write_text(SCRIPT.format(held=held, is_older=sys.version_info < (3, 14)))
    return run("train.py", nprocs=1, timeout=200)


def test_workers_of_a_fork_server_need_a_data_set_that_pickles(folder):
    assert load("None").ranks[0].log.endswith("6\n")
    assert "lock" in only(load("threading.Lock()"), "exception").message
