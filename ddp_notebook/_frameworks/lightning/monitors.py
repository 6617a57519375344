"""Tells of the metrics that ModelCheckpoint and EarlyStopping go by."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import wrapt

from ddp_notebook._frameworks.base import Decisions
from ddp_notebook._frameworks.lightning.names import PACKAGES

_ADVICE = "Pass sync_dist=True where it is given to self.log, or log a metric of torchmetrics."


def install(decisions: Decisions) -> None:
    for package in PACKAGES:
        wrapt.register_post_import_hook(functools.partial(_install, decisions, package), f"{package}.trainer.trainer")


def _install(decisions: Decisions, package: str, _: object) -> None:
    def log(original: Callable[..., Any], results: Any, fx: str, name: str, *args: Any, **kwargs: Any) -> Any:
        decisions.logged(name)
        return original(results, fx, name, *args, **kwargs)

    def save(original: Callable[..., Any], callback: Any, trainer: Any, monitor_candidates: Any) -> Any:
        decisions.decided("checkpoint", callback.monitor, monitor_candidates.get(callback.monitor), _ADVICE)
        return original(callback, trainer, monitor_candidates)

    def stop(original: Callable[..., Any], callback: Any, current: Any) -> Any:
        decisions.decided("stop", callback.monitor, current, _ADVICE)
        return original(callback, current)

    for module, kind, method, around in (
        ("trainer.connectors.logger_connector.result", "_ResultCollection", "log", log),
        ("callbacks.model_checkpoint", "ModelCheckpoint", "_save_monitor_checkpoint", save),
        ("callbacks.early_stopping", "EarlyStopping", "_evaluate_stopping_criteria", stop),
    ):
        if hasattr(owner := getattr(sys.modules.get(f"{package}.{module}"), kind, None), method):
            decisions.wrap((owner, method), around)
