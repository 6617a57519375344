"""Holds the rehearsal's verdicts against torch's own DataParallel."""

import pytest
import torch
from dp_models import CASES, HEALTHY, RAISING, rehearse_all
from gpus import is_simulated, two_gpus
from torch import nn

from ddp_notebook._training.batches import to_device
from ddp_notebook._training.steps import loss_of

pytestmark = pytest.mark.gpu
RECURRENT = {"batch-second output", "lengths on the gpu", "lstm", "padded to a total", "ragged output"}
BEYOND_THE_SIMULATOR = RECURRENT | {"generator", "sparse embedding", "sparse matrix"}


@pytest.fixture(autouse=True)
def skip_what_the_simulator_lacks(name):
    if is_simulated and name in BEYOND_THE_SIMULATOR:
        pytest.skip("the simulator has no fused RNNs, sparse tensors or CUDA generators")


@pytest.fixture(scope="module")
def by_device():
    return {device: rehearse_all(device, BEYOND_THE_SIMULATOR if is_simulated else ()) for device in ("cpu", "cuda")}


def plain_data_parallel(case):
    model, args = case.build()
    loss_of(nn.DataParallel(model.cuda(), device_ids=[0, 1])(*to_device(args, torch.device("cuda", 0)))).backward()
    return model


def verdicts(result):
    return {(finding.kind, finding.severity, finding.paths) for finding in result.findings}, result.error


@two_gpus
@pytest.mark.parametrize("name", RAISING)
def test_what_the_rehearsal_calls_an_error_raises(name):
    with pytest.raises((RuntimeError, TypeError, ValueError, AssertionError, StopIteration, IndexError)):
        plain_data_parallel(CASES[name])


@two_gpus
@pytest.mark.parametrize("name", HEALTHY)
def test_what_the_rehearsal_passes_trains(name):
    assert any(parameter.grad is not None for parameter in plain_data_parallel(CASES[name]).parameters())


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"shared cache", "layer moved in forward"}))  # those two race
def test_gpus_find_what_the_cpu_finds(by_device, name):
    """Two GPUs run the real DataParallel, and one rehearses it."""
    assert verdicts(by_device["cuda"][name]) == verdicts(by_device["cpu"][name])
