"""Code that was written for GPUs trains on pretend ones."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from gpus import join, no_gpu
from torch import nn
from trials import assert_healthy, only, replica, run, sources, values

pytestmark = pytest.mark.slow


def pretend(target, *args, **options):
    return run(target, *args, device="pretend", **options)


def test_each_rank_believes_in_its_own_gpu_and_the_result_says_that_it_is_pretend():
    def look(rank):
        join()
        made = [torch.ones(1).cuda(), torch.ones(1, device=rank), torch.ones(1).to(torch.device("cuda", rank))]
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            made.append(made[0] + torch.ones(1).pin_memory().to("cuda", non_blocking=True))
        stream.record_event().synchronize()
        made.append(torch.rand(1, device="cuda", generator=torch.Generator("cuda").manual_seed(1)))
        assert torch.cuda.max_memory_allocated() > 0
        assert torch.cuda.get_device_properties(rank).major >= 8
        return {str(tensor.device) for tensor in made}, torch.accelerator.device_count(), dist.get_backend()

    trial = pretend(look)
    assert values(trial) == [({"cuda:0"}, 2, "nccl"), ({"cuda:1"}, 2, "nccl")]
    assert "The GPUs were pretend" in str(trial)
    assert not any(rank.log for rank in trial.ranks)


@no_gpu
def test_code_that_chooses_its_device_gets_the_cpu_and_asking_for_nccl_is_no_demand():
    def choose():
        dist.init_process_group("nccl")
        dist.all_reduce(tensor := torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu"))
        return str(tensor.device)

    assert values(run(choose, device="auto")) == ["cpu", "cpu"]


@no_gpu
def test_code_that_demands_cuda_late_starts_again_with_its_files_undone(folder):
    def demand(rank):
        with Path(f"log-{rank}").open("a") as log:
            log.write(f"{torch.cuda.is_available()}\n")
        return torch.ones(1).cuda().device.index

    assert values(run(demand, device="auto")) == [0, 1]
    assert (folder / "log-1").read_text() == "True\n"


def test_half_precision_a_scaler_and_a_fused_optimizer_train():
    def train(rank):
        join()
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1).cuda(), device_ids=[rank])
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(init_scale=4)
        before = model.module.weight.detach().clone()
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                output = model(torch.randn(8, 4))
            scaler.scale(output.float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        return output.dtype, scaler.is_enabled(), torch.equal(before, model.module.weight)

    assert_healthy(trial := pretend(train))
    assert values(trial) == [(torch.float16, True, False)] * 2


def test_sync_batch_norm_gives_the_statistics_and_gradients_of_the_whole_batch():
    rows, norm = torch.randn(8, 3, 5), nn.BatchNorm1d(3)

    def half(rank):
        synced = nn.SyncBatchNorm.convert_sync_batchnorm(norm).cuda()
        mine = rows.chunk(2)[rank].cuda().requires_grad_()
        synced(mine).pow(3).sum().backward()
        return synced.running_var, mine.grad

    (variance, first), (_, second) = values(pretend(half))
    norm(rows.requires_grad_()).pow(3).sum().backward()
    torch.testing.assert_close((variance, torch.cat([first, second])), (norm.running_var, rows.grad), atol=1e-4, rtol=0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, rows):
        heads = self.into(rows).view(2, 6, 4, 2).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(2, 6, 8))


@pytest.mark.parametrize("style", ["fsdp2", "heads", "sequence"])
def test_sharded_models_get_the_gradients_of_one_device(style):
    module, rows = Attention(), torch.randn(2, 6, 8)

    def shard(rank):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh, model, mine = dist.init_device_mesh("cuda", (2,)), module.cuda(), rows.cuda()
        if style == "fsdp2":
            fully_shard(model, mesh=mesh)
        else:
            split = Shard(1) if style == "sequence" else None
            mine = mine.chunk(2, 1)[rank] if split else mine
            plan = {
                "into": ColwiseParallel(input_layouts=split, use_local_output=False),
                "out": RowwiseParallel(output_layouts=split),
            }
            parallelize_module(model, mesh, plan)
        model(mine).sum().backward()
        return model.into.weight.grad.full_tensor().clone()

    alone = copy.deepcopy(module)
    alone(rows).sum().backward()
    torch.testing.assert_close(values(pretend(shard))[1], alone.into.weight.grad)


def test_nccl_gathers_tensors_of_different_sizes():
    def gather(rank):
        join()
        pieces = [torch.empty(size, device="cuda") for size in (1, 2)]
        dist.all_gather(pieces, torch.full((rank + 1,), float(rank), device="cuda"))
        return torch.cat(pieces).tolist()

    assert values(pretend(gather)) == [[0, 1, 1]] * 2


def test_compiled_code_runs_eagerly_and_a_note_says_so():
    def train():
        model, optimizer = replica(nn.Linear(4, 1).cuda())
        torch.compile(model)(torch.randn(8, 4, device="cuda")).sum().backward()
        optimizer.step()

    assert_healthy(trial := pretend(train))
    assert any("ran eagerly" in note for note in trial.notes)


@pytest.mark.parametrize("is_called", [False, True])
def test_a_compiled_function_is_told_of_only_if_it_is_called(is_called):
    def run():
        doubled = torch.compile(dynamic=True)(lambda number: 2 * number)
        assert not is_called or doubled(2) == 4

    assert sum("ran eagerly" in note for note in pretend(run).notes) == is_called


def test_what_needs_a_real_gpu_is_undecided_with_its_line():
    def capture():
        return torch.cuda.CUDAGraph()

    assert sources(only(pretend(capture), "undecided")) == ["return torch.cuda.CUDAGraph()"]


def test_fabric_and_accelerate_get_gpus_and_half_precision():
    def with_fabric(world_size):
        from lightning import Fabric

        fabric = Fabric(accelerator="gpu", devices=world_size, precision="16-mixed", strategy="ddp")
        fabric.launch()
        model, optimizer = fabric.setup(module := nn.Linear(4, 1), torch.optim.SGD(module.parameters(), lr=0.1))
        fabric.backward(model(torch.randn(8, 4, device=fabric.device)).mean() / 1e3)
        optimizer.step()
        return str(module.weight.device)

    def with_accelerate():
        from accelerate import Accelerator

        accelerator = Accelerator(mixed_precision="fp16")
        model, optimizer = accelerator.prepare(module := nn.Linear(4, 1), torch.optim.SGD(module.parameters(), lr=0.1))
        accelerator.backward(model(torch.randn(8, 4, device=accelerator.device)).mean() / 1e3)
        optimizer.step()
        return str(module.weight.device)

    for target in (with_fabric, with_accelerate):
        assert_healthy(trial := pretend(target))
        assert values(trial) == ["cuda:0", "cuda:1"]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch does not tell an operator's reduction")
def test_mean_of_integers_is_rounded_down_as_by_nccl():
    def average(rank):
        join()
        dist.all_reduce(count := torch.tensor([1 + 3 * rank], device="cuda"), dist.ReduceOp.AVG)
        return count.item()

    assert values(pretend(average)) == [2, 2]
