"""NCCL returns before it blocks, pairs messages by order, and waits when its group is destroyed."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from gpus import join, on_every_kind_of_gpu, simulated, two_gpus
from torch import nn
from trials import assert_healthy, only, replica, run, sources, values

pytestmark = pytest.mark.slow


def ones():
    return torch.ones(2, device="cuda")


@on_every_kind_of_gpu
def test_a_ring_of_receives_is_a_proven_deadlock(device):
    def ring(rank):
        join()
        dist.recv(tensor := ones(), 1 - rank)
        dist.send(tensor, 1 - rank)
        return tensor.sum().item()

    trial = run(ring, device=device)
    assert (trial.outcome, trial.findings[0].kind) == ("deadlocked", "collective-mismatch")


@on_every_kind_of_gpu
def test_tags_are_ignored(device):
    def pair(rank):
        join()
        tensor = ones() * rank
        dist.send(tensor, 0, tag=1) if rank else dist.recv(tensor, 1, tag=2)
        return tensor.sum().item()

    assert_healthy(trial := run(pair, device=device))
    assert values(trial) == [2, 2]


@on_every_kind_of_gpu
@pytest.mark.parametrize("destroys", [False, True])
def test_a_collective_that_no_peer_joins_is_found_at_the_end(device, destroys):
    def uneven(rank):
        join()
        for _ in range(1 + rank):
            dist.all_reduce(ones())
        if destroys:
            dist.destroy_process_group()

    assert "dist.all_reduce(ones())" in sources(only(run(uneven, device=device), "collective-mismatch"))


@on_every_kind_of_gpu
def test_an_exception_behind_destroy_is_the_one_finding(device):
    def crash(rank):
        join()
        try:
            dist.all_reduce(ones())
            if rank:
                raise ValueError("a bad batch")
            dist.all_reduce(tensor := ones())
            tensor.sum().item()
        finally:
            dist.destroy_process_group()

    finding = only(run(crash, device=device), "exception")
    assert (finding.ranks, "a bad batch" in finding.message) == ((1,), True)


@on_every_kind_of_gpu
def test_a_hook_that_is_stuck_in_backward_is_named(device):
    def stick(gradient):
        time.sleep(60)

    def train(rank):
        model, optimizer = replica(nn.Linear(4, 1).cuda())
        loss = model(torch.randn(8, 4, device="cuda")).sum()
        if rank:
            loss.register_hook(stick)
        loss.backward()
        optimizer.step()
        return loss.item()

    finding = only(run(train, device=device, timeout=5), "stall")
    assert (finding.ranks, sources(finding)[0]) == ((1,), "time.sleep(60)")


@pytest.mark.gpu
@two_gpus
def test_the_watchdogs_abort_blames_the_rank_that_never_came():
    def late(rank):
        join(timeout=timedelta(seconds=3))
        dist.all_reduce(tensor := ones())
        if rank:
            time.sleep(60)
        dist.all_reduce(tensor)
        return tensor.sum().item()

    finding = only(run(late, device="cuda"), "stall")
    assert (finding.ranks, sources(finding)[0]) == ((1,), "time.sleep(60)")


@pytest.mark.gpu
@simulated
@two_gpus
def test_the_probes_add_no_synchronisation_to_a_steady_step():
    def count():
        from simcuda import stream

        model, optimizer = replica(nn.Linear(4, 1).cuda())
        counts = []
        for batch in torch.utils.data.DataLoader(torch.randn(60, 4), 2):
            optimizer.zero_grad()
            model(batch.cuda()).sum().backward()
            optimizer.step()
            counts.append(stream.syncs)
        return counts[-1] - counts[2]

    assert values(run(count, device="cuda")) == values(run(count, device="cuda", watch=False))


@pytest.mark.gpu
@simulated
@two_gpus
def test_the_probes_read_nothing_while_a_graph_is_captured():
    def capture():
        from simcuda import stream

        model, optimizer = replica(nn.Linear(4, 1).cuda())
        for step in range(6):
            stream.is_capturing = step == 4
            optimizer.zero_grad()
            model(torch.randn(8, 4, device="cuda")).sum().backward()
            optimizer.step()

    assert_healthy(trial := run(capture, device="cuda"))
    assert ["CUDA graph" in gap for gap in trial.unwatched] == [True]


@pytest.mark.gpu
def test_a_device_side_assert_in_the_last_step_is_not_swallowed():
    def look_up(rank):
        nn.Embedding(4, 2).cuda()(torch.tensor([9 * rank], device="cuda"))

    finding = only(run(look_up, device="cuda"), "exception")
    assert (finding.ranks, "device-side assert" in finding.message) == ((1,), True)


def test_running_out_of_memory_gets_advice_that_fits():
    def overflow():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    assert "batch" in only(run(overflow), "exception").fix
