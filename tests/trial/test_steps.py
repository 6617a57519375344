"""`steps=` ends any target well, and a result says what ran."""

import itertools
import os
import sys
import time
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader
from trials import assert_healthy, contents, only, replica, run, sources, train, values

import ddp_notebook as dn

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder")]
ROWS = torch.linspace(0, 1, 256).reshape(64, 4)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()


def catching_everything():
    model, optimizer = replica()
    while True:
        try:  # noqa: SIM105
            step(model, optimizer)
        except BaseException:
            pass


def catching_errors():
    model, optimizer = replica()
    while True:
        try:
            step(model, optimizer)
        except Exception:
            continue


def with_a_barrier_on_its_way_out(rank):
    try:
        train(10**9)
    finally:
        if rank:
            dist.barrier()


def with_two_optimizers():
    both = replica(), replica()
    while True:
        for model, optimizer in both:
            step(model, optimizer)


def accumulating():
    model, optimizer = replica()
    for batch in itertools.count(1):
        model(torch.randn(8, 4)).mean().backward()
        if batch % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
            print("after a step")


def whose_scaler_skips_every_step():
    model, optimizer = replica()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    while True:
        scaler.scale(model(torch.full((8, 4), 1e9)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def with_one_optimizer_inside_another():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, _ = replica()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    while True:
        step(model, optimizer)


@pytest.mark.parametrize(
    "loop",
    [
        catching_everything,
        catching_errors,
        with_a_barrier_on_its_way_out,
        with_two_optimizers,
        accumulating,
        whose_scaler_skips_every_step,
        with_one_optimizer_inside_another,
    ],
)
def test_an_endless_loop_ends_well_at_the_same_step_on_every_rank(loop):
    trial = run(loop, steps=4)
    assert_healthy(trial)
    assert [rank.steps_taken for rank in trial.ranks] == [4, 4]
    assert "4 steps" in str(trial).splitlines()[0]


def test_data_that_ends_sooner_is_fine():
    trial = run(train, 2, steps=5)
    assert_healthy(trial)
    assert trial.steps == 2


def test_steps_are_counted_unwatched_too():
    trial = run(train, 9, steps=3, watch=False)
    assert (trial.steps, len(trial.unwatched)) == (3, 1)


def test_a_module_takes_as_many_steps_as_it_is_asked_to():
    trial = run(nn.Linear(4, 1), ROWS, steps=5)
    assert (trial.steps, len(values(trial)[0]["metrics"]["losses"])) == (5, 5)


def test_a_fault_in_the_last_step_is_still_found():
    def drifting(rank):
        model, optimizer = replica()
        for number in itertools.count(1):
            optimizer.param_groups[0]["lr"] = 0.1 + rank * (number == 3)
            step(model, optimizer)

    only(run(drifting, steps=3), "replica-divergence")


@pytest.mark.parametrize("steps", [0, -1, 2.5, True, "5"])
def test_steps_must_be_a_count(steps):
    with pytest.raises(ValueError, match="Try steps=5"):
        run(train, steps=steps)


class Lit(lightning.LightningModule):
    def __init__(self, hangs=False):
        super().__init__()
        self.layer, self.hangs = nn.Linear(4, 1), hangs

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        print("validated")
        self.log("loss", self.layer(batch).square().mean(), sync_dist=True)
        if self.hangs and self.global_rank == 1:
            dist.barrier()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def lightning_trainer(**options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return lightning.Trainer(accelerator="cpu", logger=CSVLogger("run"), **quiet | options)


@pytest.mark.parametrize(
    "limit", [{"max_epochs": 1}, {"max_steps": 6}, {"max_epochs": 2, "min_epochs": 2}, {"max_time": {"seconds": 0.05}}]
)
def test_a_fitted_trainer_takes_more_steps_validates_briefly_and_saves_once(limit):
    model, loaders = Lit(), (DataLoader(ROWS, 2), DataLoader(ROWS, 2))
    trainer = lightning_trainer(callbacks=[ModelCheckpoint("run", monitor="loss")], **limit)
    trainer.fit(model, *loaders)
    before, taken = contents(), trainer.global_step
    trial = run(trainer.fit, model, *loaders, steps=5)
    assert_healthy(trial)
    assert (trial.steps, trial.ranks[0].log.count("validated")) == (5, 2)
    assert [path for path in trial.files.made if path.endswith(f"step={taken + 5}.ckpt")]
    assert (contents(), trainer.global_step) == (before, taken)


def test_a_hang_in_a_validation_that_would_come_much_later_is_found():
    trainer = lightning_trainer(max_epochs=100, check_val_every_n_epoch=50)
    trial = run(trainer.fit, Lit(hangs=True), DataLoader(ROWS, 2), DataLoader(ROWS, 2), steps=2)
    assert "dist.barrier()" in sources(only(trial, "collective-mismatch"))


def test_a_trainer_with_nothing_left_to_do_says_why():
    model, trainer = Lit(), lightning_trainer(max_epochs=1)
    trainer.fit(model, DataLoader(ROWS, 8))
    finding = only(run(trainer.fit, model, DataLoader(ROWS, 8)), "nothing-ran")
    assert finding.severity == "error"
    assert "max_epochs=1" in finding.message
    assert not dn.compare(trainer.fit, (model, DataLoader(ROWS, 8)), device="cpu").ok


def test_a_trainer_that_stops_before_its_first_step_does_not_blame_the_data():
    model, trainer = Lit(), lightning_trainer(max_time={"seconds": 0.05})
    trainer.fit(model, DataLoader(ROWS, 8))
    assert "used up its max_time" in only(run(trainer.fit, model, DataLoader(ROWS, 8)), "nothing-ran").message
    stopping = LambdaCallback(on_fit_start=lambda trainer, _: setattr(trainer, "should_stop", True))
    trainer = lightning_trainer(max_epochs=1, callbacks=[stopping])
    assert "should_stop" in only(run(trainer.fit, Lit(), DataLoader(ROWS, 8)), "nothing-ran").fix


def test_continuing_a_trainer_costs_no_checkpoint_and_a_first_fit_keeps_its_own():
    model, trainer = Lit(), lightning_trainer(max_epochs=1)
    assert not run(trainer.fit, model, DataLoader(ROWS, 8)).files.undone
    trainer.fit(model, DataLoader(ROWS, 8))
    trainer.fit_loop.max_epochs += 1
    before = contents()
    assert run(trainer.fit, model, DataLoader(ROWS, 8)).files.undone
    assert contents() == before


def test_lightnings_determinism_reaches_the_ranks():
    class Asking(Lit):
        def on_train_start(self):
            print(torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark)

    try:
        trainer = lightning_trainer(max_steps=1, deterministic=True, benchmark=True)
        assert "True True" in run(trainer.fit, Asking(), DataLoader(ROWS, 8)).ranks[1].log
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark = False


class Regressor(nn.Linear):
    def forward(self, inputs, labels):
        if not self.training:
            print("validated")
        return {"loss": (super().forward(inputs).squeeze(1) - labels).square().mean()}


def hugging_face_trainer(**options):
    rows = [{"inputs": row, "labels": row.sum()} for row in ROWS]
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    arguments = transformers.TrainingArguments("out", use_cpu=True, disable_tqdm=True, **sizes, **options)
    return transformers.Trainer(Regressor(4, 1), arguments, train_dataset=rows, eval_dataset=rows)


def test_a_hugging_face_trainer_takes_more_steps_evaluates_briefly_and_rotates_nothing_away():
    trainer = hugging_face_trainer(max_steps=8, save_steps=8, save_total_limit=1, eval_strategy="steps", eval_steps=8)
    trainer.train()
    os.utime("out/checkpoint-8", (0, 0))  # rotation goes by age, unless all are of the same second
    before = contents()
    trial = run(trainer.train, steps=3)
    assert_healthy(trial)
    assert (trial.steps, trial.ranks[0].log.count("validated")) == (3, 2)
    assert any("checkpoint-3" in path for path in trial.files.made)
    assert contents() == before


def test_a_function_goes_no_further_than_its_trainers_last_step():
    def job():
        hugging_face_trainer(max_steps=99, save_strategy="no").train()
        print("publishing the model")

    trial = run(job, steps=2)
    assert_healthy(trial)
    assert trial.steps == 2
    assert "publishing" not in trial.ranks[0].log


def test_an_empty_loader_is_named_under_steps_and_is_no_fault_without():
    def job():
        for _ in DataLoader(ROWS, 100, drop_last=True):
            pass

    assert_healthy(run(job))
    assert "drop_last=True" in sources(only(run(job, steps=3), "nothing-ran"))[0]


@pytest.mark.parametrize(("steps", "severity"), [(None, "warning"), (2, "error")])
def test_a_script_that_exits_early_is_told_with_its_line(steps, severity):
    Path("job.py").write_text("import sys\nif len(sys.argv) < 2:\n    sys.exit(0)\nprint('training')\n")
    finding = only(run("job.py", steps=steps), "nothing-ran")
    assert (finding.severity, finding.locations[0].line) == (severity, 3)


def test_an_exit_on_a_scripts_last_line_is_its_end():
    Path("job.py").write_text(
        "import sys\ndef main():\n    return 0\nif __name__ == '__main__':\n    sys.exit(main())\n"
    )
    assert_healthy(run("job.py"))
    assert_healthy(run(lambda: sys.exit()))


def alone():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        step(model, optimizer)
    dist.barrier()


@pytest.mark.parametrize(("steps", "severity"), [(None, "warning"), (2, "error")])
def test_separate_copies_are_a_finding(steps, severity):
    finding = only(run(alone, steps=steps), "separate-copies")
    assert (finding.severity, sources(finding)[0]) == (severity, "optimizer.step()")


def test_one_rank_is_no_separate_copy():
    assert_healthy(run(alone, nprocs=1))


def test_weights_that_are_averaged_by_hand_are_said_to_be_unwatched():
    def by_hand():
        model = nn.Linear(4, 2)
        step(model, torch.optim.SGD(model.parameters(), lr=0.1))
        dist.all_reduce(model.weight.data)

    trial = run(by_hand)
    assert "not known which ranks should agree" in trial.unwatched[0]
    assert "nothing found wrong" not in str(trial).splitlines()[0]
    assert run(train).unwatched == ()


def test_a_run_that_advances_at_its_time_limit_is_no_stall():
    trial = run(train, 10**9, timeout=1.5)
    assert (trial.outcome, trial.findings) == ("timed-out", ())


def test_a_run_that_advanced_and_then_stopped_is_a_stall():
    def job(rank):
        train()
        time.sleep(600 * rank)
        dist.barrier()

    assert only(run(job, timeout=3), "stall").ranks == (1,)
