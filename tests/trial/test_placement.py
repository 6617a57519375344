import pytest

from ddp_notebook._trial import Options
from ddp_notebook._trial.placement import place


@pytest.mark.parametrize(
    ("options", "gpus", "expected", "why"),
    [
        (Options(), 0, (2, "cpu", "gloo"), "no GPU"),
        (Options(), 1, (2, "cuda", "nccl"), "share a GPU"),
        (Options(), 4, (4, "cuda", "nccl"), "GPU of its own"),
        (Options(nprocs=6), 4, (6, "cuda", "nccl"), "share a GPU"),
        (Options(device="pretend"), 4, (4, "pretend", "nccl"), "as asked"),
        (Options(device="cpu", nprocs=3), 4, (3, "cpu", "gloo"), "as asked"),
        (Options(strategy="dp"), 1, (2, "cuda", "gloo"), "rehearsal"),
        (Options(strategy="dp"), 2, (2, "cuda", "gloo"), "nn.DataParallel with 2 replicas on 2 GPUs"),
        (Options(strategy="single", nprocs=4), 2, (1, "cuda", "gloo"), "one process"),
    ],
)
def test_the_hardware_decides_and_the_reason_is_given(options, gpus, expected, why):
    placed = place(options, gpus=gpus, nccl=True)
    assert (placed.nprocs, placed.device, placed.backend) == expected
    assert why in placed.reason
