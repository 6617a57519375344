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
def test_a_graph_is_captured_unread_and_each_replay_is_a_step():
    def capture():
        (model, optimizer), graph = replica(nn.Linear(4, 1).cuda()), torch.cuda.CUDAGraph()
        for step in range(5):
            if step == 4:
                graph.capture_begin()
            optimizer.zero_grad()
            model(torch.randn(8, 4, device="cuda")).sum().backward()
            optimizer.step()
        graph.capture_end()
        for _ in range(20):
            graph.replay()
            print("replayed")

    assert_healthy(trial := run(capture, device="cuda"))
    assert (trial.steps, ["CUDA graph" in gap for gap in trial.unwatched]) == (24, [True])
    for steps, is_only, replays in ((4, False, 0), (8, False, 4), (5, True, 0)):  # the capture itself is no step
        assert_healthy(trial := run(capture, device="cuda", steps=steps, steps_only=is_only))
        assert (trial.steps, trial.ranks[0].log.count("replayed")) == (steps, replays)


@pytest.mark.gpu
@simulated
@two_gpus
def test_a_ranks_last_wait_is_on_the_gpu_that_it_used():
    def compute(rank):
        dist.init_process_group("nccl")  # GPU 0 stays current
        torch.ones(1, device=rank)
        torch.cuda.memory_reserved = lambda gpu=None: 2**21 * (gpu == rank)  # the simulator has no allocator
        torch.cuda.synchronize = lambda gpu=None: print("waits for", gpu)

    assert [rank.log.partition("waits for")[2] for rank in run(compute, device="cuda").ranks] == [" 0\n", " 1\n"]


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_can_coalesce_gathers():
    def gather(rank, world_size):
        wholes = [torch.zeros(size * world_size, device="cuda") for size in (1, 2)]
        with dist._coalescing_manager():
            for size, whole in enumerate(wholes, 1):
                dist.all_gather_into_tensor(whole, torch.full((size,), float(rank), device="cuda"))
        return wholes[0].tolist()

    size = torch.cuda.device_count() + 1
    assert values(run(gather, device="cuda", nprocs=size)) == [list(range(size))] * size


def join_as(version, **options):
    torch.__version__ = type(torch.__version__)(version)
    dist.init_process_group("nccl", **options)


def test_from_torch_2_15_a_group_belongs_to_the_local_ranks_gpu():
    def reduce(rank, version, is_named):
        torch.cuda.set_device(gpu := torch.device("cuda", 1 - rank))
        join_as(version, **{"device_id": gpu} if is_named else {})
        dist.all_reduce(ones())

    assert run(reduce, "2.14", False, device="pretend").ok
    assert run(reduce, "2.15", True, device="pretend").ok
    assert "is bound to device" in only(run(reduce, "2.15", False, device="pretend"), "wrong-device").message


def test_from_torch_2_15_a_group_starts_cuda_and_sends_only_contiguous_tensors():
    def send(rank, version):
        join_as(version)
        print(torch.cuda.is_initialized())
        (dist.recv if rank else dist.send)(torch.ones(2, 3, device=rank).t(), 1 - rank)

    old, new = (run(send, version, device="pretend") for version in ("2.14", "2.15"))
    assert (old.ok, old.ranks[0].log) == (True, "False\n")
    assert new.ranks[0].log.startswith("True")
    assert "must be contiguous" in new.findings[0].message


def test_a_group_that_was_given_a_gpu_takes_no_others_tensors():
    def reduce(rank):
        join_as("2.14", device_id=torch.device("cuda", rank))
        dist.all_reduce(ones())

    assert only(run(reduce, device="pretend"), "wrong-device").ranks == (1,)


def test_nccls_refusal_of_a_shared_gpu_is_known_in_any_words():
    def share():
        join_as("2.14")
        ones()
        raise dist.DistBackendError("NCCL error: invalid usage\nLast error: words of a later release")

    assert "a later release" in only(run(share, device="pretend"), "wrong-device").message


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
