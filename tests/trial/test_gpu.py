import pytest
import torch
import torch.distributed as dist
from trials import assert_healthy, only, replica, values

import ddp_notebook as dn

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def train(module, poisoned=None):
    model, optimizer = replica(module.cuda())
    for step in range(3):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4, device="cuda")).square().mean()
        (loss / 0 if (dist.get_rank(), step) == (poisoned, 1) else loss).backward()
        optimizer.step()
    return module.weight, dist.get_backend(), torch.cuda.current_device()


def test_ranks_use_the_gpus_after_this_process_has_and_return_cpu_tensors():
    module = torch.nn.Linear(4, 1).cuda()
    before = module.weight.clone()
    trial = dn.trial(train, args=(module,), nprocs=2, timeout=120)
    assert_healthy(trial)
    (first, backend, _), (second, _, device) = values(trial)
    assert (backend, device) == ("cpu:gloo,cuda:nccl", 1)
    assert first.device.type == "cpu"
    assert torch.equal(first, second)
    assert torch.equal(module.weight, before)


def test_a_nan_on_the_gpu_is_traced_to_its_rank():
    assert only(dn.trial(train, args=(torch.nn.Linear(4, 1), 1), nprocs=2, timeout=120), "non-finite").ranks == (1,)


@two_gpus
def test_a_mismatch_under_nccl_is_proven():
    def part(rank):
        tensor = torch.ones(2, device="cuda")
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0) if rank else dist.all_reduce(tensor)
        return tensor.sum().item()

    assert dn.trial(part, nprocs=2, timeout=120).outcome == "deadlocked"


def test_tensors_that_stay_on_the_cpu_are_reduced_too():
    def total():
        dist.all_reduce(tensor := torch.ones(()))
        return tensor.item()

    assert values(dn.trial(total, nprocs=2, timeout=120)) == [2, 2]


def test_device_cpu_keeps_ranks_off_the_gpus():
    assert values(dn.trial(torch.cuda.is_available, nprocs=2, device="cpu")) == [False, False]
