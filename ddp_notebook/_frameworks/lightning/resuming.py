"""Saves a checkpoint in the middle of `Trainer.fit`, as ModelCheckpoint would, or resumes from it."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from ddp_notebook._frameworks.lightning.names import PACKAGES
from ddp_notebook._internals import patching

_SAVE = """
import {package} as rank_lightning


class SaveAtBatch(rank_lightning.Callback):
    has_saved = False

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= {step} and not self.has_saved:
            self.has_saved = True
            kinds = [getattr(saver, "save_weights_only", False) for saver in trainer.checkpoint_callbacks]
            trainer.save_checkpoint(os.environ["NOTES"] + "/middle.ckpt", weights_only=bool(kinds) and all(kinds))


def saving(trainer, *args, fit=rank_lightning.Trainer.fit, **kwargs):
    trainer.callbacks.append(SaveAtBatch())
    return fit(trainer, *args, **kwargs)


rank_lightning.Trainer.fit = saving"""
_RESUME = """
import {package} as rank_lightning


def resuming(trainer, *args, fit=rank_lightning.Trainer.fit, **kwargs):
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # the unbroken run has just written it
    return fit(trainer, *args, **kwargs | {{"ckpt_path": os.environ["NOTES"] + "/middle.ckpt"}})


rank_lightning.Trainer.fit = resuming"""


def source(package: str, step: int, *, is_resumed: bool) -> str:
    return (_RESUME if is_resumed else _SAVE).format(package=package, step=step)


def install(checkpoint: str, is_due: Callable[[], bool] | None) -> None:
    for package in PACKAGES:
        hook = functools.partial(_install, checkpoint, is_due, package)
        patching.when_imported(f"{package}.trainer.trainer", hook)


def _install(checkpoint: str, is_due: Callable[[], bool] | None, package: str, module: Any) -> None:
    fits: list[None] = []

    def fit(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(trainer, *args, **kwargs)
        if not fits and is_due is None:
            bound.arguments["ckpt_path"] = checkpoint
            if "weights_only" in bound.signature.parameters:
                bound.arguments["weights_only"] = False  # the unbroken run has just written it
        elif not fits and is_due:
            trainer.callbacks.append(_saver(importlib.import_module(package), checkpoint, is_due))
        fits.append(None)
        return original(*bound.args, **bound.kwargs)

    patching.wrap((module.Trainer, "fit"), fit)


def _saver(lightning: Any, checkpoint: str, is_due: Callable[[], bool]) -> Any:
    class SaveForComparison(lightning.Callback):  # type: ignore[misc]
        has_saved = False

        def on_train_batch_end(self, trainer: Any, *_: object) -> None:
            if not self.has_saved and is_due():
                self.has_saved = True
                kinds = [getattr(saver, "save_weights_only", False) for saver in trainer.checkpoint_callbacks]
                trainer.save_checkpoint(checkpoint, weights_only=bool(kinds) and all(kinds))

    return SaveForComparison()
