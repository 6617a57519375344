"""Makes a Lightning Trainer that was built in the notebook take part in the trial's process group."""

import importlib
from typing import Any

import torch

from ddp_notebook import _frameworks

METRIC_FILE = "logger_connector/result.py"


def join(trainer: Any, device: torch.device, *, per_node: int, nodes: int) -> None:
    """Shipped as it is, a Trainer would train alone on every rank, and say nothing."""
    package = _package(trainer)
    strategies = importlib.import_module(f"{package}.strategies")
    environments = importlib.import_module(f"{package}.plugins.environments")
    old, model = trainer.strategy, trainer.lightning_module
    if isinstance(old, strategies.ParallelStrategy):
        strategy = old
        strategy.accelerator = strategy.parallel_devices = strategy.cluster_environment = None
        strategy._precision_plugin = strategy._checkpoint_io = None
        if hasattr(strategy, "_start_method"):
            strategy._start_method = "popen"  # the one launcher that accepts processes started by others
    else:
        strategy = strategies.DDPStrategy()
    gpus = max(torch.cuda.device_count(), 1)
    strategy.parallel_devices = [
        torch.device("cuda", index % gpus) if device.type == "cuda" else device for index in range(per_node)
    ]
    _reconnect(trainer, device, strategy, [environments.TorchElasticEnvironment()], nodes)
    if model is not None:
        trainer.strategy.connect(model)


def confine(trainer: Any, device: torch.device) -> None:
    """For a trial in one process, whatever number of devices the Trainer was built for."""
    strategies = importlib.import_module(f"{_package(trainer)}.strategies")
    model = trainer.lightning_module
    _reconnect(trainer, device, strategies.SingleDeviceStrategy(device), [], 1)
    if model is not None:
        trainer.strategy.connect(model)


def outcome(trainer: Any) -> dict[str, Any]:
    module = trainer.lightning_module
    return {
        "state_dict": {} if module is None else module.state_dict(),
        "metrics": dict(trainer.callback_metrics),
    }


def metric_name(frame_locals: dict[str, Any]) -> str:
    """The name given to `self.log`, from a frame of the method that reduces it."""
    name = getattr(getattr(frame_locals.get("self"), "meta", None), "name", "")
    return name if isinstance(name, str) else ""


def _package(trainer: Any) -> str:
    base = next(kind for kind in _frameworks.lightning_trainers() if isinstance(trainer, kind))
    return base.__module__.removesuffix(".trainer.trainer")


def _reconnect(trainer: Any, device: torch.device, strategy: Any, plugins: list[Any], nodes: int) -> None:
    # Metrics of an earlier fit are bound to the old strategy, and logging them again would be refused.
    for loop in (
        trainer.fit_loop.epoch_loop,
        trainer.fit_loop.epoch_loop.val_loop,
        trainer.validate_loop,
        trainer.test_loop,
    ):
        loop._results.clear()
    old = trainer._accelerator_connector
    plugins += [plugin for plugin in (old._precision_plugin_flag, old.checkpoint_io, old._layer_sync) if plugin]
    trainer._accelerator_connector = type(old)(
        accelerator=device.type,
        devices=len(getattr(strategy, "parallel_devices", None) or [device]) if device.type == "cpu" else "auto",
        num_nodes=nodes,
        strategy=strategy,
        plugins=plugins,
        precision=None if old._precision_plugin_flag else old._precision_flag,
        use_distributed_sampler=old.use_distributed_sampler,
    )
