import ctypes
import logging
import os
import subprocess
import sys
import warnings
from pathlib import Path

from trials import run

from ddp_notebook._results.trial import IN_MEMORY
from ddp_notebook._trial import logs


def test_every_kind_of_output_lands_in_its_own_ranks_log(capsys):
    def speak(rank):
        print("printed", rank)
        logging.getLogger("job").error("logged %d", rank)
        warnings.warn(f"warned {rank}", stacklevel=1)
        ctypes.CDLL(None).puts(f"native {rank}".encode())
        subprocess.run(["echo", f"child {rank}"], check=True)
        os.write(2, b"\xff\xfe not UTF-8\n")

    trial = run(speak)
    for word in ("printed", "logged", "warned", "native", "child"):
        assert f"{word} 1" in trial.ranks[1].log
        assert f"{word} 1" not in trial.ranks[0].log
    assert "\ufffd\ufffd not UTF-8" in trial.ranks[0].log
    assert "[rank 1] printed 1" in capsys.readouterr().out


def test_a_long_log_is_whole_on_disk_and_bounded_in_memory():
    def flood():
        sys.stdout.writelines("".join(f"{n}\n" for n in range(at, at + 1000)) for at in range(0, 1_000_000, 1000))

    rank = run(flood, nprocs=1).ranks[0]
    assert len(rank.log) < IN_MEMORY
    assert rank.log.startswith("0\n1\n")
    assert rank.log.endswith("999999\n")
    assert rank.log_file in rank.log
    assert Path(rank.log_file).read_text().split() == [str(n) for n in range(1_000_000)]


def test_the_file_stops_at_its_limit_and_says_so(monkeypatch):
    monkeypatch.setattr(logs, "ON_DISK", 3 * 2**20)
    rank = run(lambda: print("x" * 5 * 2**20, "end"), nprocs=1).ranks[0]
    assert os.path.getsize(rank.log_file) == 3 * 2**20
    assert "its first 3,145,728 bytes are in" in rank.log
    assert rank.log.endswith("x end\n")
