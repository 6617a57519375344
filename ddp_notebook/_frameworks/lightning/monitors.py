"""Tells of the metrics that ModelCheckpoint and EarlyStopping go by."""

from collections.abc import Callable
from typing import Any

from ddp_notebook._frameworks.base import Decisions
from ddp_notebook._internals import names, patching

_ADVICE = "Pass sync_dist=True where it is given to self.log, or log a metric of torchmetrics."


def install(decisions: Decisions) -> None:
    def log(original: Callable[..., Any], results: Any, fx: str, name: str, *args: Any, **kwargs: Any) -> Any:
        decisions.logged(name, bool(kwargs.get("sync_dist")) and not kwargs.get("rank_zero_only"))
        return original(results, fx, name, *args, **kwargs)

    def save(original: Callable[..., Any], callback: Any, trainer: Any, monitor_candidates: Any) -> Any:
        decisions.decided("checkpoint", callback.monitor, monitor_candidates.get(callback.monitor), _ADVICE)
        return original(callback, trainer, monitor_candidates)

    def stop(original: Callable[..., Any], callback: Any, current: Any) -> Any:
        decisions.decided("stop", callback.monitor, current, _ADVICE)
        return original(callback, current)

    arounds = (names.LIGHTNING_LOG, log), (names.LIGHTNING_SAVE_BEST, save), (names.LIGHTNING_STOP_EARLY, stop)
    for targets, around in arounds:
        for target in targets:
            patching.wrap(target, around)
