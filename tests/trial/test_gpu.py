import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from gpus import simulated, two_gpus
from trials import assert_healthy, only, replica, run, values

pytestmark = pytest.mark.gpu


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
    trial = run(train, module, device="auto")
    assert_healthy(trial)
    (first, backend, _), (second, _, device) = values(trial)
    assert (backend, device) == ("cpu:gloo,cuda:nccl", 1)
    assert first.device.type == "cpu"
    assert torch.equal(first, second)
    assert torch.equal(module.weight, before)


def test_a_nan_on_the_gpu_is_traced_to_its_rank():
    assert only(run(train, torch.nn.Linear(4, 1), 1, device="auto"), "non-finite").ranks == (1,)


@two_gpus
def test_a_mismatch_under_nccl_is_proven():
    def part(rank):
        tensor = torch.ones(2, device="cuda")
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0) if rank else dist.all_reduce(tensor)
        return tensor.sum().item()

    assert run(part, device="auto").outcome == "deadlocked"


def test_tensors_that_stay_on_the_cpu_are_reduced_too():
    def total():
        dist.all_reduce(tensor := torch.ones(()))
        return tensor.item()

    assert values(run(total, device="auto")) == [2, 2]


def test_device_cpu_keeps_ranks_off_the_gpus():
    assert values(run(torch.cuda.is_available)) == [False, False]


def test_a_hugging_face_trainer_from_the_notebook_keeps_its_batch_size(folder):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels=None):
            return {"loss": super().forward(x).square().mean()}

    rows = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(16)]
    arguments = TrainingArguments("out", per_device_train_batch_size=2, num_train_epochs=1, optim="sgd", report_to=[])
    trial = run(Trainer(Model(4, 1), arguments, train_dataset=rows).train, device="auto", timeout=120)
    assert_healthy(trial)
    assert trial.steps == 4


def test_a_library_that_starts_cuda_on_import_does_not_spoil_the_ranks(folder, monkeypatch):
    (library := folder / "site-packages").mkdir()
    (library / "eager_cuda.py").write_text("import torch\n\ntorch.cuda.init()\n")
    monkeypatch.setenv("PYTHONPATH", str(library), prepend=os.pathsep)
    probe = "import torch; from ddp_notebook._processes import template as t; print(t._first_to_start_cuda({}))"
    command = [sys.executable, "-c", probe.format(["json", "eager_cuda", "csv"])]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "eager_cuda\n"


@simulated
def test_ranks_can_use_gpus_that_only_the_driver_can_count():
    """As under MIG, where counting them starts CUDA."""
    code = "import torch, ddp_notebook as dn; dn.trial(lambda: torch.ones(1).cuda(), device='cuda').assert_ok()"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | {"SIM_MIG": "1"}, capture_output=True)
    assert not done.returncode, done.stderr
