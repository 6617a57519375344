"""What the tests of GPU code share."""

import os

import pytest
import torch
import torch.distributed as dist

is_simulated = "SIM_GPUS" in os.environ
no_gpu = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine with no GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
simulated = pytest.mark.skipif(not is_simulated, reason="reads the simulator's state")
on_every_kind_of_gpu = pytest.mark.parametrize("device", ["pretend", pytest.param("cuda", marks=pytest.mark.gpu)])


def join(**options):
    """Starts a rank as a script for torchrun does."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", **options)
