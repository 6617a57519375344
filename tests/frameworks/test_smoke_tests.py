"""The one cut serves accelerate's loaders and the Trainers, which then evaluate, save and begin their next epoch."""

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from trials import assert_healthy, only, run, sources

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder")]
ROWS = torch.arange(4024.0).sin().reshape(1006, 4)
WHOLE = ("steps", "last-batch", "epoch-end", "evaluation", "save", "next-epoch")


class Stream(IterableDataset):
    def __init__(self, is_shared=False):
        self.is_shared = is_shared

    def __iter__(self):
        return iter(ROWS[dist.get_rank() :: 2] if self.is_shared else ROWS)


def printed(trial, word):
    return [line.removeprefix(f"{word} ") for line in trial.ranks[0].log.splitlines() if line.startswith(f"{word} ")]


def accelerated(is_stream, accumulation, workers):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    loader = DataLoader(Stream(), 8) if is_stream else DataLoader(ROWS, 8, shuffle=True, num_workers=workers)
    optimizer = torch.optim.SGD((model := nn.Linear(4, 1)).parameters(), lr=0.1)
    model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, loader, DataLoader(ROWS, 8))
    for epoch in range(9):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            print("batch", epoch, loader.end_of_dataloader)
        with torch.no_grad():
            print("evaluated", sum(len(accelerator.gather_for_metrics(model(batch))) for batch in held_out))
        accelerator.save_state("state")


@pytest.mark.parametrize(
    ("is_stream", "accumulation", "workers", "steps"),
    [(False, 1, 0, 3), (False, 1, 0, 2), (False, 1, 0, 1), (False, 3, 0, 2), (False, 1, 2, 3), (True, 1, 0, 3)],
)
def test_accelerates_loader_knows_its_last_batch(is_stream, accumulation, workers, steps):
    trial = run(accelerated, is_stream, accumulation, workers, steps=steps)
    assert_healthy(trial)
    assert (trial.steps, trial.unwatched) == (steps, ())
    assert printed(trial, "batch 0") == ["False"] * (steps * accumulation - 1) + [str(steps > 1)]
    assert printed(trial, "evaluated") == [str(16 + 1006 % 16)]
    assert set(WHOLE) - set(trial.lived) == ({"last-batch"} if is_stream or steps == 1 else set())


class Lit(lightning.LightningModule):
    def __init__(self, waits_alone_in=""):
        super().__init__()
        self.layer, self.waits_alone_in = nn.Linear(4, 1), waits_alone_in

    def training_step(self, batch):
        print("batch", len(batch))
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        print("validated", len(batch))
        self.log("loss", self.layer(batch).square().mean(), sync_dist=True)

    def tell(self, hook):
        print("hook", hook)
        if hook == self.waits_alone_in and self.global_rank == 0:
            dist.barrier()

    def on_train_epoch_start(self):
        self.tell(f"start {self.current_epoch}")

    def on_train_epoch_end(self):
        self.tell("epoch end")

    def on_train_end(self):
        self.tell("end")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def lightning_trainer(**options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return lightning.Trainer(accelerator="cpu", **quiet | options)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_lightning_gets_the_last_batch_and_begins_its_next_epoch(accumulation):
    trainer = lightning_trainer(max_epochs=9, accumulate_grad_batches=accumulation)
    trial = run(trainer.fit, Lit(), DataLoader(ROWS, 8, shuffle=True), DataLoader(ROWS, 8), steps=3)
    assert_healthy(trial)
    assert (trial.steps, trial.lived, trial.unwatched) == (3, WHOLE, ())
    assert printed(trial, "batch")[: 3 * accumulation] == ["8"] * (3 * accumulation - 1) + ["7"]
    assert printed(trial, "validated") == ["8", "8", "8", "7"]  # its sanity check comes first
    assert printed(trial, "hook") == ["start 0", "epoch end", "start 1", "end"]


@pytest.mark.parametrize("steps", [1, 3])
def test_lightning_ends_a_stream(steps):
    loaders = DataLoader(Stream(is_shared=True), 8), DataLoader(Stream(is_shared=True), 8)
    trial = run(lightning_trainer(max_epochs=9).fit, Lit(), *loaders, steps=steps)
    assert_healthy(trial)
    assert (trial.steps, set(WHOLE) - set(trial.lived)) == (steps, {"last-batch"})


@pytest.mark.parametrize("hook", ["epoch end", "start 1", "end"])
def test_a_barrier_on_one_rank_in_a_late_hook_is_found(hook):
    def job():
        lightning_trainer(max_epochs=9, devices=2).fit(Lit(hook), DataLoader(ROWS, 8))

    finding = only(run(job, steps=2), "collective-mismatch")
    assert "dist.barrier()" in sources(finding) or hook == "epoch end"  # where it meets the save's own barrier


def test_after_its_last_epoch_the_code_finds_a_checkpoint_whose_turn_had_not_come():
    def job():
        trainer = lightning_trainer(max_epochs=1, devices=2, callbacks=[ModelCheckpoint(every_n_train_steps=50)])
        trainer.fit(Lit(), DataLoader(ROWS, 8))
        return trainer.validate(dataloaders=DataLoader(ROWS, 8), ckpt_path="best", verbose=False)

    trial = run(job, steps=2)
    assert_healthy(trial)
    assert "loss" in trial.ranks[0].value[0]


class Regressor(nn.Linear):
    def forward(self, inputs, labels):
        print("batch" if self.training else "validated", len(inputs))
        return {"loss": (super().forward(inputs).squeeze(1) - labels).square().mean()}


def hugging_face_trainer(**options):
    rows = [{"inputs": row, "labels": row.sum()} for row in ROWS]
    arguments = transformers.TrainingArguments("out", use_cpu=True, disable_tqdm=True, **options)
    return transformers.Trainer(Regressor(4, 1), arguments, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize(("accumulation", "strategy"), [(1, "epoch"), (3, "steps")])
def test_hugging_face_evaluates_saves_and_begins_its_next_epoch(accumulation, strategy):
    options = {"eval_strategy": strategy, "save_strategy": strategy, "load_best_model_at_end": True}
    trial = run(hugging_face_trainer(gradient_accumulation_steps=accumulation, **options).train, steps=3)
    assert_healthy(trial)
    assert (trial.steps, trial.lived, trial.unwatched) == (3, WHOLE, ())
    assert (len(printed(trial, "batch")), trial.ranks[0].value["result"].global_step) == (4 * accumulation, 3)
    assert 2 <= len(printed(trial, "validated")) <= accumulation + 1


def test_steps_only_stops_a_trainer_before_it_evaluates_or_saves():
    fit = lightning_trainer(max_epochs=9, num_sanity_val_steps=0).fit, Lit(), DataLoader(ROWS, 8), DataLoader(ROWS, 8)
    for call in (fit, (hugging_face_trainer(eval_strategy="epoch").train,)):
        trial = run(*call, steps=3, steps_only=True)
        assert_healthy(trial)
        assert (trial.steps, printed(trial, "batch"), printed(trial, "validated")) == (3, ["8"] * 3, [])
        assert not [path for path in trial.files.made if "checkpoint" in path]
