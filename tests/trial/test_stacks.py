"""Every rank has a stack in the user's code, with its time, also when it ended before it could be asked."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from trials import replica, run

from ddp_notebook._display import plain, stacks


def uneven(rank):
    model, optimizer = replica()
    for _ in range(5 + rank):
        model(torch.randn(8, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def reduces_alone(rank):
    model, _ = replica()
    if rank == 0:
        dist.all_reduce(torch.ones(1))
    model(torch.randn(8, 4)).sum().backward()


def killed(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1000)


@pytest.mark.parametrize(
    ("target", "rank", "source"),
    [(uneven, 1, ".backward()"), (reduces_alone, 0, "all_reduce"), (reduces_alone, 1, ".backward()")],
)
def test_a_rank_is_shown_where_the_users_code_was(target, rank, source):
    trial = run(target)
    main = trial.ranks[rank].stacks[0]
    assert source in [frame.source for frame in main.frames if frame.file == __file__][-1]
    assert 0 < main.seconds <= trial.seconds


def test_the_panel_accounts_for_every_rank():
    text = plain.render(stacks.section(run(uneven)).blocks)
    assert "s into the run" in text
    assert "No stack from rank 0 (finished)" in text
    text = plain.render(stacks.section(run(killed)).blocks)
    assert "time.sleep(1000)" in text
    assert "rank 1" in text
