"""A trial never writes to the user's run in wandb or MLflow, and a rehearsal reports to neither."""

from pathlib import Path

import lightning
import mlflow
import pytest
import torch
import wandb
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from torch.utils.data import DataLoader
from trials import assert_healthy, contents, run, train, values

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(folder, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_CONSOLE", "off")  # or it would copy what this process prints of a trial
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    mlflow.set_tracking_uri((folder / "mlruns").as_uri())
    yield
    wandb.teardown()
    mlflow.end_run()
    mlflow.set_tracking_uri(None)


class Logging(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        self.log("trial_loss", loss := self.layer(batch).mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(logger, **options):
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "log_every_n_steps": 1}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=logger, **quiet)
    return run(trainer.fit, Logging(), DataLoader(torch.arange(8.0)[:, None], 2), **options)


def wandb_runs():
    return {path.stem: b"trial_loss" in path.read_bytes() for path in Path().rglob("offline-run-*/*.wandb")}


def test_code_that_logs_to_the_live_wandb_run_works_and_leaves_it_alone():
    live = wandb.init(config={"rate": 0.5})

    def job():
        wandb.log({"trial_loss": 1})
        live.log({"trial_loss": 1})
        return wandb.config.rate

    assert values(run(job)) == [0.5, 0.5]
    live.finish()
    assert wandb_runs() == {f"run-{live.id}": False}


def test_a_wandb_logger_starts_no_run_in_the_notebook_and_none_at_all_under_steps():
    assert_healthy(fit(WandbLogger(offline=True), steps=2, files="keep"))
    assert (wandb.run, wandb_runs()) == (None, {})


def test_a_wandb_logger_leaves_its_live_run_alone():
    logger = WandbLogger(offline=True)
    live = logger.experiment
    assert_healthy(fit(logger, files="keep"))
    live.finish()
    assert wandb_runs() == {f"run-{live.id}": False}


def test_a_wandb_logger_with_no_run_yet_reports_to_a_new_one():
    assert_healthy(fit(WandbLogger(offline=True)))
    assert list(wandb_runs().values()) == [True]


def test_a_wandb_run_that_the_code_resumes_by_its_id_is_a_new_one():
    assert values(run(lambda: wandb.init(id="real", resume="must").id, nprocs=1)) != ["real"]


def test_code_that_logs_to_an_existing_mlflow_run_works_and_leaves_it_alone():
    live = mlflow.start_run().info.run_id
    before = contents(f"mlruns/0/{live}")

    def job():
        with mlflow.start_run(run_id=live):
            mlflow.log_metric("trial_loss", 1)
            mlflow.log_text("notes", "notes.txt")

    assert_healthy(run(job, ignore="file-race"))  # both ranks do write the run's meta.yaml
    assert contents(f"mlruns/0/{live}") == before


@pytest.mark.parametrize(("options", "runs"), [({}, 1), ({"steps": 2, "files": "keep"}, 0)])
def test_a_new_mlflow_run_is_made_unless_the_trial_is_a_rehearsal(options, runs):
    mlflow.search_experiments()

    def job(rank):
        if not rank:
            mlflow.set_experiment("tuning")
            mlflow.log_metric("trial_loss", 1)
        train()

    assert_healthy(run(job, **options))
    assert len(list(Path("mlruns").rglob("trial_loss"))) == runs


def test_an_mlflow_logger_with_a_run_reports_to_a_new_one():
    logger = MLFlowLogger(tracking_uri=mlflow.get_tracking_uri())
    live = logger.run_id
    assert_healthy(fit(logger, files="keep"))
    (metric,) = Path("mlruns").rglob("trial_loss")
    assert live not in metric.parts
