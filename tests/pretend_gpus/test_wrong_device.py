"""`wrong-device` reads the same on pretend, shared and real GPUs."""

import pytest
import torch
import torch.distributed as dist
from gpus import join, on_every_kind_of_gpu
from torch import nn
from torch.utils.data import DataLoader
from trials import assert_healthy, only, replica, run, sources

pytestmark = [on_every_kind_of_gpu, pytest.mark.slow]


def test_every_rank_on_gpu_0_is_told_to_set_its_device(device):
    def train():
        dist.init_process_group("nccl")
        module = nn.Linear(4, 1).cuda()
        replica(module)

    finding = only(run(train, device=device), "wrong-device")
    assert (finding.ranks, sources(finding)[0]) == ((1,), "module = nn.Linear(4, 1).cuda()")
    assert "set_device" in finding.fix


@pytest.mark.parametrize("location", [None, "cpu"])
def test_a_checkpoint_needs_a_map_location(device, location, folder):
    def load(rank):
        join()
        if rank == 0:
            torch.save(torch.ones(3, device="cuda"), "weights.pt")
        dist.barrier()
        return torch.load("weights.pt", map_location=location).sum().item()

    trial = run(load, device=device)
    if location:
        assert_healthy(trial)
    else:
        assert only(trial, "wrong-device").ranks == (1,)
        assert "map_location" in trial.findings[0].fix


def test_a_tensor_fixed_to_one_gpu_is_traced_to_its_line(device):
    def scale():
        join()
        weights = torch.ones(3, device="cuda:0")
        return torch.ones(3, device="cuda") * weights

    finding = only(run(scale, device=device), "wrong-device")
    assert (finding.ranks, sources(finding)[0]) == ((1,), 'weights = torch.ones(3, device="cuda:0")')


def test_a_cpu_tensor_given_to_nccl_names_its_rank(device):
    def total(rank):
        join()
        dist.all_reduce(torch.ones(1, device="cpu" if rank else "cuda"))

    finding = only(run(total, device=device), "wrong-device")
    assert finding.ranks == (1,)
    assert "CPU tensor" in finding.message


def test_clipping_gradients_stays_on_the_ranks_own_gpu(device):
    def train():
        model, optimizer = replica(nn.Linear(4, 1).cuda())
        model(torch.randn(8, 4, device="cuda")).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    assert_healthy(run(train, device=device))


@pytest.mark.parametrize("source", ["notebook", "worker", "file", "old constructor", "buffer"])
def test_labels_that_were_never_moved_are_found_wherever_they_come_from(device, source, folder):
    labels = torch.tensor([0, 1])
    torch.save(labels, "labels.pt")
    sources_of_labels = {
        "notebook": lambda: labels,
        "worker": lambda: next(iter(DataLoader([0, 1], 2, num_workers=1))),
        "file": lambda: torch.load("labels.pt"),
        "old constructor": lambda: next(iter(DataLoader([0, 1], 2, collate_fn=torch.LongTensor))),
        "buffer": lambda: torch.frombuffer(bytearray(16), dtype=torch.int64),
    }

    def add(is_moved):
        join()
        given = sources_of_labels[source]()
        return (torch.ones(2, device="cuda") + (given.cuda() if is_moved else given)).tolist()

    assert only(run(add, False, device=device), "wrong-device").ranks == (0, 1)
    assert_healthy(run(add, True, device=device))


def test_the_lengths_of_packed_sequences_must_stay_on_the_cpu(device):
    def pack(place):
        join()
        rows, lengths = torch.ones(3, 2, device="cuda"), torch.tensor([3, 1], device=place)
        return nn.utils.rnn.pack_padded_sequence(rows, lengths).batch_sizes.device.type

    assert "1D CPU int64" in only(run(pack, "cuda", device=device), "exception").message
    assert run(pack, "cpu", device=device).ranks[0].value == "cpu"
