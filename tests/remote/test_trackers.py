"""A trial never writes to the user's run in a tracker, and a smoke test reports to none."""

import contextlib
import json
from pathlib import Path

import lightning
import mlflow
import pytest
import torch
import torch.distributed as dist
import wandb
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from servers import serving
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


def test_an_mlflow_run_and_its_artifacts_are_read_back_by_a_peer():
    mlflow.set_experiment("tuning")
    earlier = mlflow.start_run().info.run_id
    mlflow.log_text("mine", "notes.txt")
    mlflow.end_run()
    before = contents()

    def job(rank):
        made = [None]
        mlflow.set_experiment("tuning")
        if not rank:
            with mlflow.start_run() as started:
                mlflow.log_metric("loss", 1)
            mlflow.MlflowClient().log_text(earlier, "smoke", "notes.txt")
            made = [started.info.run_id]
        dist.broadcast_object_list(made)
        train()
        with mlflow.start_run(made[0]) if rank else contextlib.nullcontext():
            runs = mlflow.search_runs(output_format="list")
        return [each.data.metrics for each in runs], mlflow.artifacts.load_text(f"runs:/{earlier}/notes.txt")

    assert values(run(job, steps=5, files="keep")) == [([{"loss": 1}, {}], "smoke")] * 2
    # If another test has imported Comet, it logs MLflow's runs to a folder of its own.
    assert {path: held for path, held in contents().items() if not path.startswith(".cometml-runs")} == before


def test_the_registry_keeps_its_champion_and_the_trial_sees_its_own():
    client = mlflow.MlflowClient()
    client.create_registered_model("prod")
    client.create_model_version("prod", "file:///models/1")
    client.set_registered_model_alias("prod", "champion", "1")
    before = contents()

    def job():
        client = mlflow.MlflowClient()
        version = mlflow.register_model("file:///models/2", "prod").version
        client.set_registered_model_alias("prod", "champion", version)
        client.set_model_version_tag("prod", version, "tested", "yes")
        client.delete_model_version("prod", "1")
        mlflow.register_model("file:///models/3", "new")
        train()
        champion = client.get_model_version_by_alias("prod", "champion")
        versions = [each.version for each in client.search_model_versions("name = 'new'")]
        return champion.version, champion.source, champion.tags, client.get_registered_model("prod").aliases, versions

    seen = ("2", "file:///models/2", {"tested": "yes"}, {"champion": "2"}, ["1"])
    assert values(run(job, nprocs=1, steps=5, files="keep")) == [seen]
    assert contents() == before


def test_wandbs_api_reads_but_does_not_write(monkeypatch):
    queries = []

    def answer(method, path, body):
        queries.append(json.loads(body or "{}").get("query", ""))
        found = {"id": "1", "name": "real", "state": "finished", "config": "{}", "summaryMetrics": "{}", "tags": []}
        return {"data": {"viewer": {"id": "1", "entity": "us", "username": "us"}, "project": {"run": found}}}

    def job():
        found = wandb.Api().run("us/project/real")
        found.summary.update({"best": 1})
        found.delete()
        return found.state, wandb.sweep({"method": "grid", "parameters": {"a": {"values": [1]}}}, "us", "project")

    with serving(answer) as (address, _):
        monkeypatch.setenv("WANDB_BASE_URL", address)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        assert values(run(job, nprocs=1, files="undo"))[0][0] == "finished"
    assert queries
    assert not [query for query in queries if "mutation" in query]


def test_comet_hears_nothing(monkeypatch):
    def job():
        import comet_ml

        experiment = comet_ml.start(project_name="tuning")
        experiment.log_metric("loss", 1)
        comet_ml.ExistingExperiment(previous_experiment="a" * 32).log_metric("loss", 2)
        comet_ml.API().delete_experiment("a" * 32)
        comet_ml.API().create_project("us", "new")
        return experiment.get_metric("loss")

    asked = []
    with serving(lambda method, path, body: asked.append(path) or {"version": "9.0.0"}) as (address, writes):
        monkeypatch.setenv("COMET_URL_OVERRIDE", f"{address}/clientlib/")
        monkeypatch.setenv("COMET_API_KEY", "made-up")
        assert values(run(job, nprocs=1, files="undo")) == [1]
    assert writes + [path for path in asked if "/write/" in path] == []


def test_trackio_logs_to_a_folder_of_the_trials(folder, monkeypatch):
    def job(address):
        import trackio

        trackio.init("tuning", "real", server_url=f"{address}?write_token=x", resume="must", webhook_url=address)
        trackio.log({"loss": 1})
        trackio.alert("done")
        trackio.finish()
        train()
        return [row["loss"] for row in trackio.sqlite_storage.SQLiteStorage.get_logs("tuning", "real")]

    monkeypatch.setenv("TRACKIO_DIR", str(folder / "trackio"))
    with serving() as (address, writes):
        assert values(run(job, address, nprocs=1, steps=5, files="keep")) == [[1]]
    assert (writes, contents()) == ([], {})
