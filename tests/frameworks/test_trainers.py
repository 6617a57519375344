import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader
from trials import assert_healthy, only, run, values

pytestmark = pytest.mark.slow

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Mean(lightning.LightningModule):
    """Each step lowers its weight by the batch's mean, so the end result tells how the data was shared."""

    def __init__(self, spare=False):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.spare = nn.Linear(1, 1) if spare else None

    def training_step(self, batch):
        self.log("ranks", float(self.trainer.world_size))
        return self.weight * batch.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def numbers():
    return DataLoader(torch.arange(8.0), batch_size=2)


@pytest.mark.parametrize(
    "options", [{}, {"devices": 2, "strategy": "ddp_fork"}, {"devices": 3, "strategy": "ddp_spawn"}, {"precision": 64}]
)
def test_a_lightning_trainer_built_here_runs_as_real_ddp(options):
    model, trainer = Mean(), lightning.Trainer(accelerator="cpu", max_epochs=1, **QUIET, **options)
    trial = run(trainer.fit, model, numbers())
    assert_healthy(trial)
    # Two steps over four numbers each. Independent copies would take four, and end at -14.
    assert [value["state_dict"]["weight"].item() for value in values(trial)] == [-7, -7]
    assert values(trial)[0]["metrics"]["ranks"] == 2
    assert (model.weight.item(), trainer.global_step) == (0, 0)


def test_a_trainer_that_a_function_closes_over_runs_as_real_ddp_after_a_fit_here():
    model, trainer = Mean(), lightning.Trainer(accelerator="cpu", max_epochs=1, **QUIET)
    trainer.fit(model, numbers())
    trainer.fit_loop.max_epochs = 2

    def train():
        trainer.fit(model, numbers())
        return model.weight.item()

    assert values(run(train)) == [-21, -21]


def test_only_rank_zero_is_rank_zero_to_a_preloaded_lightning():
    from lightning.pytorch.utilities import rank_zero_only

    assert values(run(lambda: rank_zero_only(lambda: "ran")())) == ["ran", None]


def test_a_trainer_built_in_the_function_for_one_device_is_not_passed_off_as_ddp():
    trial = run(lambda: lightning.Trainer(accelerator="cpu", max_epochs=1, **QUIET).fit(Mean(), numbers()))
    assert only(trial, "separate-copies").severity == "warning"


@pytest.mark.parametrize("strategy", ["ddp_notebook", "ddp_spawn"])
def test_a_trainer_built_in_the_function_uses_the_ranks_whatever_it_would_start(strategy):
    def train():
        options = {"accelerator": "cpu", "devices": 2, "strategy": strategy, "max_epochs": 99}
        lightning.Trainer(**options, **QUIET).fit(Mean(), numbers())

    trial = run(train, steps=3)
    assert (trial.ok, trial.findings, trial.steps) == (True, (), 3)


def test_lightning_names_the_unused_parameter():
    trial = run(lightning.Trainer(accelerator="cpu", max_epochs=1, **QUIET).fit, Mean(spare=True), numbers())
    assert "spare.weight" in only(trial, "unused-parameter").message


def test_lightning_metrics_logged_in_a_different_order_are_crossed():
    class Unordered(Mean):
        def training_step(self, batch):
            for name in sorted(["loss", "count"], reverse=self.global_rank == 1):
                self.log(name, batch.mean(), on_step=False, on_epoch=True, sync_dist=True)
            return self.weight * batch.mean()

    trial = run(lightning.Trainer(accelerator="cpu", max_epochs=1, **QUIET).fit, Unordered(), numbers())
    assert "'count'" in only(trial, "crossed-collectives").message


@pytest.mark.parametrize("steps", [None, 2])
def test_a_synced_log_on_one_rank_is_a_hang_also_in_a_smoke_test(steps, folder):
    class LogsAlone(Mean):
        def validation_step(self, batch, index):
            pass

        def on_validation_epoch_end(self):
            if self.trainer.is_global_zero:
                self.log("spread", 1.0, sync_dist=True)

    def job():
        trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=1, num_sanity_val_steps=0, **QUIET)
        trainer.fit(LogsAlone(), numbers(), numbers())

    finding = only(run(job, steps=steps), "collective-mismatch")
    assert (finding.ranks, finding.locations[0].source[:17]) == ((0,), 'self.log("spread"'), finding.message


def fit(model, loader, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for batch in loader:
        optimizer.zero_grad()
        backward(model(batch.reshape(-1, 1)).mean())
        optimizer.step()
    return next(model.parameters()).item()


def zero():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def test_fabric_works_inside_the_function():
    def train(world_size):
        fabric = lightning.Fabric(accelerator="cpu", devices=world_size)
        fabric.launch()
        return fit(fabric.setup(zero()), fabric.setup_dataloaders(numbers()), fabric.backward)

    trial = run(train)
    assert_healthy(trial)
    assert values(trial) == [-7, -7]


def test_accelerate_works_inside_the_function():
    def train():
        accelerator = Accelerator()
        return fit(*accelerator.prepare(zero(), numbers()), accelerator.backward)

    trial = run(train)
    assert_healthy(trial)
    assert values(trial) == [-7, -7]


def test_an_accelerator_built_here_is_refused():
    accelerator = Accelerator(cpu=True)
    assert "into the function" in only(run(lambda: accelerator.num_processes), "unshippable").fix


def test_an_accelerator_is_refused_as_such_in_the_middle_of_an_epoch():
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(4)))
    for number, _ in enumerate(loader):  # meanwhile it holds a weak reference, which cannot be pickled
        if not number:
            trial = run(lambda: accelerator.num_processes)
    assert "into the function" in only(trial, "unshippable").fix


def hugging_face_trainer(folder, **options):
    config = transformers.BertConfig(
        vocab_size=32, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=2, per_device_train_batch_size=2, report_to="none", use_cpu=True, **options
    )
    rows = [{"input_ids": [1, number], "labels": number % 2} for number in range(16)]
    return transformers.Trainer(transformers.BertForSequenceClassification(config), arguments, train_dataset=rows)


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_hugging_face_trainer_built_here_runs_as_real_ddp(tmp_path, has_trained):
    trainer = hugging_face_trainer(tmp_path)
    if has_trained:
        trainer.train()
    before = trainer.model.classifier.weight.clone()
    trial = run(trainer.train)
    assert_healthy(trial)
    first, second = values(trial)
    assert first["result"].global_step == 8  # alone, it would take 16
    assert "train_loss" in first["metrics"]
    assert torch.equal(first["state_dict"]["classifier.weight"], second["state_dict"]["classifier.weight"])
    assert not torch.equal(first["state_dict"]["classifier.weight"], before)
    assert torch.equal(trainer.model.classifier.weight, before)


def test_hugging_face_names_the_unused_parameter(tmp_path):
    trainer = hugging_face_trainer(tmp_path, ddp_find_unused_parameters=False)
    trainer.model.spare = nn.Linear(1, 1)
    assert "spare.weight" in only(run(trainer.train), "unused-parameter").message
