import argparse
import threading
import types

import lightning
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from real_transports import arrives, check, first_paths
from torch.utils.tensorboard import SummaryWriter


@pytest.fixture
def trainer(tmp_path):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(max_steps=1, limit_val_batches=0, accelerator="cpu", default_root_dir=tmp_path, **quiet)
    trainer.fit(BoringModel())
    return trainer


def test_a_fitted_trainer_is_fine(trainer):
    assert check(trainer, ["spawn", "pickle", "yaml", "checkpoint"]).ok
    assert arrives(trainer, "pickle")


def test_each_culprit_is_one_finding_at_its_public_path(trainer, tmp_path):
    trainer.lightning_module.layer.guard = threading.Lock()
    with SummaryWriter(tmp_path) as trainer.checkpoint_callback.writer:
        report = check(trainer, name="trainer")
    assert first_paths(report) == ["trainer.callbacks[0].writer", "trainer.lightning_module.layer.guard"]


def test_the_profilers_weak_proxy_is_not_blamed_for_the_models_class(trainer):
    trainer.lightning_module.__class__ = type("Local", (BoringModel,), {})
    assert [finding.paths for finding in check(trainer).findings] == [("obj.lightning_module",)]


def test_yaml_checks_the_hyperparameters_alone(trainer):
    trainer.lightning_module.guard = threading.Lock()
    trainer.lightning_module.hparams["data"] = {"guard": threading.Lock()}
    assert first_paths(check(trainer, "yaml")) == ["obj.lightning_module.hparams['data']['guard']"]


def test_checkpoint_checks_what_the_trainer_would_write(trainer, tmp_path):
    trainer.lightning_module.hparams["args"] = argparse.Namespace(lr=0.1)
    assert first_paths(check(trainer, "checkpoint")) == ["obj.lightning_module.hparams['args']"]
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(Exception, match=r"argparse\.Namespace"):
        torch.load(tmp_path / "last.ckpt")


def test_a_trainer_with_no_model_has_an_undecided_checkpoint():
    assert [finding.kind for finding in check(lightning.Trainer(), "checkpoint").findings] == ["undecided"]


@pytest.mark.parametrize("transports", [["pickle", "yaml"], ["yaml", "spawn", "deepcopy"]])
def test_one_lock_in_the_hyperparameters_is_one_finding_with_one_path(transports):
    model = lightning.LightningModule()
    model.hparams.guard = threading.Lock()
    (finding,) = check(model, transports, name="model").findings
    assert (finding.paths, finding.transports) == (("model.hparams['guard']",), tuple(transports))


def test_one_lock_that_two_transports_reach_by_different_ways_is_one_finding():
    model = lightning.LightningModule()
    model.hparams.data = model.data = types.SimpleNamespace(guard=threading.Lock())
    (finding,) = check(model, ["pickle", "yaml"], name="model").findings
    assert finding.paths == ("model.data.guard", "model.hparams['data'].guard")
