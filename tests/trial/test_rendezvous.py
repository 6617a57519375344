"""Ranks that could never meet for real do not pass, although the trial gives them a store of its own."""

from pathlib import Path

import pytest
from trials import assert_healthy, only, run

pytestmark = pytest.mark.slow
SCRIPT = """
import os, torch, torch.distributed as dist
def work(rank):
    {}
    dist.barrier()
if __name__ == "__main__":
    {}
    torch.multiprocessing.spawn(work, nprocs=2)
"""
ADDRESS = 'os.environ.setdefault("MASTER_ADDR", "localhost"); os.environ["MASTER_PORT"] = "29500"'
BY_VARIABLES = 'dist.init_process_group("gloo", rank=rank, world_size=2)'


def attempt(joining, before="pass"):
    Path("spawns.py").write_text(SCRIPT.format(joining, before))
    return run("spawns.py")


@pytest.mark.parametrize(
    ("joining", "before", "words"),
    [
        (BY_VARIABLES, "pass", "MASTER_ADDR and MASTER_PORT"),
        ('dist.init_process_group("gloo", world_size=2)', ADDRESS, "reads RANK"),
        ('dist.init_process_group("gloo", f"tcp://localhost:2950{rank}", None, 2, rank)', "pass", "never meet"),
        ('dist.init_process_group("gloo", "tcp://localhost:29500", world_size=2)', "pass", "needs rank"),
        (BY_VARIABLES.replace("gloo", "ncll"), ADDRESS, 'no backend "ncll"'),
    ],
)
def test_ranks_that_could_not_meet_fail_at_their_line(folder, joining, before, words):
    finding = only(attempt(joining, before), "exception")
    assert (words in finding.message, finding.locations[0].source) == (True, joining)


@pytest.mark.parametrize(
    "joining", [BY_VARIABLES, 'dist.init_process_group("gloo", f"file:///a?rank={rank}&world_size=2")']
)
def test_ranks_that_could_meet_pass(folder, joining):
    assert_healthy(attempt(joining, ADDRESS))


def test_an_address_from_the_shell_counts(folder, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("MASTER_PORT", "29500")
    assert_healthy(attempt(BY_VARIABLES))
