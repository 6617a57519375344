"""The named GPUs, against what real ones say of themselves."""

import pytest
import torch

import ddp_notebook as dn
from ddp_notebook._estimate import hardware

GIB = 2**30


@pytest.mark.parametrize(
    ("gpu", "ranks", "reserved", "free"),
    [  # in GiB, from the errors of Vad-R1's issue 11 and torchtune's issue 2071
        ("A100-80GB", 4, 56.70 + 14.15, 6.96),
        ("RTX-4090", 8, 22.41 + 0.20, 0.21),
    ],
)
def test_a_gpu_has_no_more_room_than_a_real_job_found(gpu, ranks, reserved, free):
    room = hardware.find(gpu).as_one_of(ranks).room / GIB
    assert reserved + free - 1 < room <= reserved + free


@pytest.mark.parametrize(("typed", "name"), [("H100 80GB", "H100"), ("l4-24gb", "L4"), ("H200-141GB", "H200")])
def test_a_gpu_is_found_by_the_size_on_its_box(typed, name):
    assert hardware.find(typed).name == name


@pytest.mark.slow
def test_the_program_is_told_the_gpus_capability_and_memory():
    def train():
        assert torch.cuda.get_device_capability() == (8, 9)
        assert round(torch.cuda.get_device_properties(0).total_memory / GIB) == 22
        weight = torch.ones(2**20, device="cuda", requires_grad=True)
        weight.sum().backward()
        torch.optim.SGD([weight]).step()

    dn.estimate(train, nprocs=1, gpu="L4").assert_ok()
