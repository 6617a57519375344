"""Makes a Lightning Trainer that was built in the notebook take part in a trial."""

import importlib
import inspect
from collections.abc import Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from ddp_notebook._frameworks.base import FirstBatch, Place
from ddp_notebook._frameworks.lightning import names
from ddp_notebook._internals import interpreter
from ddp_notebook._internals import names as private

if TYPE_CHECKING:
    import torch


def join(trainer: Any, place: Place) -> None:
    """Shipped as it is, a Trainer would train alone on every rank, and say nothing."""
    import torch

    package, device = names.package_of_trainer(trainer), place.device
    strategies = importlib.import_module(f"{package}.strategies")
    environments = importlib.import_module(f"{package}.plugins.environments")
    old, model = trainer.strategy, trainer.lightning_module
    if isinstance(old, strategies.ParallelStrategy):
        strategy = old
        strategy.accelerator = strategy.parallel_devices = strategy.cluster_environment = None
        private.LIGHTNING_STRATEGY_PRECISION.put(strategy, None)
        private.LIGHTNING_STRATEGY_IO.put(strategy, None)
        private.LIGHTNING_START_METHOD.put(strategy, "popen")  # the one that accepts processes started by others
    else:
        strategy = strategies.DDPStrategy()
    strategy.parallel_devices = [
        torch.device("cuda", index) if device.type == "cuda" else device for index in range(place.per_node)
    ]
    _reconnect(trainer, device, strategy, [environments.TorchElasticEnvironment()], place.nodes)
    if model is not None:
        trainer.strategy.connect(model)


def confine(trainer: Any, place: Place) -> None:
    """For a trial in one process, whatever number of devices the Trainer was built for."""
    strategies = importlib.import_module(f"{names.package_of_trainer(trainer)}.strategies")
    model = trainer.lightning_module
    _reconnect(trainer, place.device, strategies.SingleDeviceStrategy(place.device), [], 1)
    if model is not None:
        trainer.strategy.connect(model)


def outcome(trainer: Any) -> dict[str, Any]:
    module = trainer.lightning_module
    return {
        "state_dict": {} if module is None else module.state_dict(),
        "metrics": dict(trainer.callback_metrics),
    }


def first_batch(fit: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> FirstBatch | None:
    """Lightning 2 has no DataParallel strategy to run the whole training with."""
    trainer, given = fit.__self__, inspect.signature(fit).bind(*args, **kwargs).arguments
    model, package = given.get("model"), importlib.import_module(names.package_of_trainer(trainer))
    if not isinstance(model, package.LightningModule):
        return None
    trainer.strategy.connect(model)
    loaders = given.get("train_dataloaders")
    source = given.get("datamodule", loaders if isinstance(loaders, package.LightningDataModule) else None)
    if source is not None or loaders is None:
        source = model if source is None else source
        source.trainer = trainer
        source.prepare_data()
        source.setup("fit")
        loaders = source.train_dataloader()
    combined = package.utilities.CombinedLoader
    batch, *_ = next(iter(loaders if isinstance(loaders, combined) else combined(loaders, "max_size_cycle")))
    return model, (batch,), {}


def metric_name(frame: FrameType) -> str:
    """The name given to `self.log`, from a frame of the method that reduces it."""
    if not frame.f_code.co_filename.endswith("logger_connector/result.py"):
        return ""
    name = getattr(getattr(interpreter.variables(frame).get("self"), "meta", None), "name", "")
    return name if isinstance(name, str) else ""


def _reconnect(trainer: Any, device: "torch.device", strategy: Any, plugins: list[Any], nodes: int) -> None:
    # Metrics of an earlier fit are bound to the old strategy, and logging them again would be refused.
    for loop in (
        trainer.fit_loop.epoch_loop,
        trainer.fit_loop.epoch_loop.val_loop,
        trainer.validate_loop,
        trainer.test_loop,
    ):
        private.LIGHTNING_RESULTS.of(loop).clear()
    old = private.LIGHTNING_CONNECTOR.of(trainer)
    precision, layer_sync = private.LIGHTNING_PRECISION_PLUGIN.of(old), private.LIGHTNING_LAYER_SYNC.of(old)
    plugins += [plugin for plugin in (precision, old.checkpoint_io, layer_sync) if plugin]
    connector = type(old)(
        accelerator=device.type,
        devices=len(getattr(strategy, "parallel_devices", None) or [device]) if device.type == "cpu" else "auto",
        num_nodes=nodes,
        strategy=strategy,
        plugins=plugins,
        precision=None if precision else private.LIGHTNING_PRECISION.of(old),
        use_distributed_sampler=old.use_distributed_sampler,
    )
    private.LIGHTNING_CONNECTOR.put(trainer, connector)
