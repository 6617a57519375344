"""Each way of training holds what its own arithmetic says that it should."""

import os

import pytest
import torch
import torch.distributed as dist
from large_models import llama, stack, train, weights_of
from torch import nn

import ddp_notebook as dn

pytestmark = pytest.mark.slow
WEIGHTS = weights_of(2048, 8)


def measured(target, *args, nprocs=8, nnodes=1, **kwargs):
    result = dn.estimate(target, args, kwargs, nprocs=nprocs, nnodes=nnodes, gpu="A100-80GB", timeout=200)
    result.assert_ok()
    return result


def near(size):
    return pytest.approx(size, rel=0.02)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_fsdp_keeps_a_shard_and_gathers_twice_and_scatters_once(wrapper):
    result = measured(train, wrapper)
    assert result.parts["optimizer"] == near(2 * WEIGHTS / 8)
    assert result.peak < 1.5 * WEIGHTS
    assert result.traffic == near(WEIGHTS + 2 * WEIGHTS / 8)


def test_tensor_parallelism_splits_the_weights_and_reduces_activations():
    result = measured(train, "tensor", batch_size=512, kernels="plain")
    assert result.parts["optimizer"] == near(2 * WEIGHTS / 8)
    assert result.traffic == near(2 * 8 * 512 * 2048 * 4)
    assert not any("no_sync" in note for note in result.notes)


def pipeline(rank, world_size):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    part = stack(2048, 6 if rank == 2 else 2).cuda()
    stage = PipelineStage(part, rank, world_size, torch.device("cuda", rank))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(part.parameters())
    while True:
        batch = torch.randn(256, 2048, device="cuda")
        schedule.step(*[batch] * (rank == 0), target=batch if rank == world_size - 1 else None)
        optimizer.step()
        optimizer.zero_grad()


def test_every_stage_of_a_pipeline_is_run_and_the_fullest_is_told():
    result = measured(pipeline, nprocs=4)
    assert result.rank == 2
    assert result.parts["parameters"] == near(weights_of(2048, 6))
    assert result.traffic == near(2 * 256 * 2048 * 4)


def with_deepspeed(stage, accumulation=1):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 8,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": stage},
        "gradient_clipping": 1.0,
        "gradient_accumulation_steps": accumulation,
    }
    engine = deepspeed.initialize(model=stack(2048, 8), config=config)[0]
    while True:
        engine.backward(engine(torch.randn(8, 2048, device="cuda", dtype=torch.bfloat16)).float().mean())
        engine.step()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_keeps_a_shard_of_the_master_weights_and_of_two_moments(stage):
    pytest.importorskip("deepspeed")
    result = measured(with_deepspeed, stage)
    assert result.parts["optimizer"] == near(3 * WEIGHTS / 8)
    assert result.traffic >= WEIGHTS / 2


def test_deepspeed_is_not_told_to_use_no_sync_which_it_refuses():
    pytest.importorskip("deepspeed")
    assert "no_sync" not in str(measured(with_deepspeed, 2, accumulation=4))


def hugging_face(lora=False, **settings):
    import transformers

    model = llama()
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=["q_proj", "v_proj"]))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32000, (512, 256))]
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=2, report_to=[], bf16=True, **settings
    )
    transformers.Trainer(model, arguments, train_dataset=rows).train()


LLAMA = 4 * (2 * 32000 * 1024 + 4 * (4 * 1024 * 1024 + 3 * 1024 * 2816))


def test_hugging_faces_trainer_saves_its_checkpoint_and_leaves_no_file():
    result = measured(hugging_face, gradient_accumulation_steps=2)
    assert result.parts["optimizer"] == near(2 * LLAMA)
    assert result.traffic == near(LLAMA)
    assert not os.listdir()


def test_hugging_faces_trainer_under_fsdp():
    result = measured(hugging_face, fsdp="full_shard auto_wrap", gradient_checkpointing=True)
    assert result.parts["optimizer"] == near(2 * LLAMA / 8)


def test_lora_has_gradients_and_moments_for_its_adapters_alone():
    pytest.importorskip("peft")
    result, adapters = measured(hugging_face, lora=True), 4 * 4 * 2 * 2 * 64 * 1024
    assert result.parts["parameters"] == near(LLAMA)
    assert result.parts["optimizer"] == near(2 * adapters)


def with_lightning(strategy, precision):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = stack(2048, 8)

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch).mean(), prog_bar=True)
            return loss

        def validation_step(self, batch):
            self.log("val", self.net(batch).mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    loader = torch.utils.data.DataLoader(torch.randn(4096, 2048), 8, num_workers=1)
    trainer = lightning.Trainer(devices=8, num_nodes=dist.get_world_size() // 8, strategy=strategy, precision=precision)
    trainer.fit(Model(), loader, loader)


@pytest.mark.parametrize(("strategy", "precision", "shards"), [("ddp", "16-mixed", 1), ("fsdp", "32-true", 16)])
def test_lightnings_trainer_on_two_machines(strategy, precision, shards):
    result = measured(with_lightning, strategy, precision, nnodes=2)
    assert result.parts["optimizer"] == near(2 * WEIGHTS / shards)
    assert not os.listdir()


def experts():
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 8}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, experts_implementation="eager"))
    model = nn.parallel.DistributedDataParallel(model.cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        tokens = torch.randint(32000, (4, 512), device="cuda")
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_tokens_are_spread_evenly_over_experts_and_a_note_says_so():
    result = measured(experts)
    assert result.parts["optimizer"] == near(2 * result.parts["parameters"])
    assert any("spread evenly" in note for note in result.notes)


def test_a_module_with_its_batch_is_trained_under_ddp():
    result = measured(stack(512, 2), torch.randn(64, 512), nprocs=4)
    assert result.parts["parameters"] == near(weights_of(512, 2))
    assert result.traffic == near(weights_of(512, 2))
