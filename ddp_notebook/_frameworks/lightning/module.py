"""Trains a LightningModule for a few steps on one batch, with a real Trainer, so that its hooks and logging work."""

import contextlib
import importlib
import inspect
import itertools
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from ddp_notebook._frameworks.base import Wrap
from ddp_notebook._frameworks.lightning import names
from ddp_notebook._results.origin import bases_of
from ddp_notebook._training.steps import Batch, TrainingLog, loss_of


class _Enough(Exception):
    """Ends `fit` before the hooks for the end of an epoch, which expect validation to have run."""


def as_batch(batch: Batch) -> Batch:
    """`training_step` takes one `batch`; users pass `(batch,)`, `(batch, 0)`, `(inputs, labels)` or keywords."""
    args, kwargs = batch
    if len(args) == 1 or (len(args) == 2 and type(args[1]) is int):
        return (args[0],), {}
    return (args or kwargs.get("batch", kwargs),), {}


def train(
    module: Any, batch: Batch, device: torch.device, count: int, *, ddp: bool = False, wrap: Wrap | None = None
) -> TrainingLog:
    if wrap and module.automatic_optimization:  # a replica cannot step an optimizer
        with _stepping_through(module, wrap(module, "training_step")) as logged:
            done = train(module, batch, device, count)
        done.logged.update(logged)
        return done
    lightning = importlib.import_module(names.package_among(bases_of(type(module))))
    steps = TrainingLog()
    if type(module).configure_optimizers is lightning.LightningModule.configure_optimizers:
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=1e-3)
    with _quiet(), contextlib.suppress(_Enough):
        trainer = lightning.Trainer(
            **_placement(lightning, device, ddp),
            max_epochs=1,
            limit_val_batches=0,
            logger=importlib.import_module(f"{lightning.__name__}.loggers.logger").DummyLogger(),
            callbacks=[_recorder(lightning, steps, count)],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, _Repeated(batch[0][0], count))
    return steps


@contextlib.contextmanager
def _stepping_through(module: Any, parallel: nn.Module) -> Iterator[dict[str, Any]]:
    """Make `training_step` run on the replicas of `parallel`. Yields what they log."""
    logged: dict[str, Any] = {}
    takes_index = len(inspect.signature(module.training_step).parameters) > 1

    def training_step(batch: Any, batch_idx: int) -> torch.Tensor | None:
        output = parallel(batch, batch_idx) if takes_index else parallel(batch)
        return None if output is None else loss_of(output)

    def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(value, (int, float, torch.Tensor)):
            logged[name] = _number(value)

    with mock.patch.dict(vars(module), training_step=training_step, log=log):
        yield logged


class _Repeated:
    def __init__(self, batch: Any, count: int) -> None:
        self.batch, self.count = batch, count

    def __len__(self) -> int:
        return self.count + 100  # room for a scheduler that is sized by the number of steps

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self.batch, len(self))


def _placement(lightning: Any, device: torch.device, ddp: bool) -> dict[str, Any]:
    if not ddp:
        return {"accelerator": device.type, "strategy": lightning.strategies.SingleDeviceStrategy(device), "devices": 1}
    environments = importlib.import_module(f"{lightning.__name__}.plugins.environments")
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    strategy = lightning.strategies.DDPStrategy(
        parallel_devices=[device] * local,
        cluster_environment=environments.TorchElasticEnvironment(),
    )
    return {"accelerator": device.type, "strategy": strategy, "num_nodes": torch.distributed.get_world_size() // local}


def _recorder(lightning: Any, steps: TrainingLog, count: int) -> Any:
    class Recorder(lightning.Callback):  # type: ignore[misc]
        def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
            steps.logged.update({name: _number(value) for name, value in trainer.callback_metrics.items()})
            if index == count:
                raise _Enough

        def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
            steps.losses.append(loss.item())

    return Recorder()


def _number(value: Any) -> float:
    return float(value.detach().float().mean() if isinstance(value, torch.Tensor) else value)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The user did not build this Trainer, so its banners and its advice on loaders are not for them."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", message=".*(GPU available but not used|LeafSpec|validation_step)")
        for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield
