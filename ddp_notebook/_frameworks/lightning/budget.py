"""Has `Trainer.fit` validate, save and end its epoch at the last step. It goes by its own counts."""

import functools
import importlib
import os
from typing import Any

from ddp_notebook._frameworks.base import Budget
from ddp_notebook._frameworks.lightning.names import PACKAGES
from ddp_notebook._internals import names, patching

_UNDER_STEPS = "Pass steps=5 (--steps 5) to take five more steps, or "


def install(budget: Budget) -> None:
    def fit(package: str, when_spawning: bool, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (names.LIGHTNING_START_METHOD.of(trainer.strategy) == "spawn") != when_spawning:
            return original(trainer, *args, **kwargs)
        with budget.training(trainer, functools.partial(_idleness, trainer, budget)):
            if budget.limit is None:
                return original(trainer, *args, **kwargs)
            _make_room(trainer, budget.limit)
            ending = _ending(importlib.import_module(package), budget)
            trainer.callbacks.append(ending)
            try:
                with patching.wrap((type(trainer.fit_loop), "advance"), run_epoch):
                    return original(trainer, *args, **kwargs)
            finally:
                trainer.callbacks[:] = [callback for callback in trainer.callbacks if callback is not ending]

    def run_epoch(original: Any, loop: Any) -> None:
        if not budget.run_epoch(lambda: original(loop)):
            raise StopIteration  # which ends the loop over epochs

    for package, spawned in zip(PACKAGES, names.LIGHTNING_SPAWNED_FIT, strict=True):
        patching.wrap(f"{package}.trainer.trainer:Trainer.fit", functools.partial(fit, package, False))
        patching.wrap(spawned, functools.partial(fit, package, True))  # it runs after the Trainer was pickled


def _make_room(trainer: Any, steps: int) -> None:
    loop = trainer.fit_loop
    if trainer.global_step:
        if loop.max_epochs not in (None, -1):
            loop.max_epochs = max(loop.max_epochs, loop.epoch_progress.current.processed + steps + 1)
        if trainer.max_steps != -1:  # Lightning counts the steps of every optimizer
            room = steps * max(len(trainer.optimizers), 1)
            loop.epoch_loop.max_steps = max(trainer.max_steps, trainer.global_step + room)
        for timer in _timers(trainer):
            timer.load_state_dict({"time_elapsed": {"train": -timer.time_elapsed()}})  # which it adds to its own count


def _timers(trainer: Any) -> list[Any]:
    """`max_time` is kept by one of these callbacks."""
    return [each for each in trainer.callbacks if hasattr(each, "time_remaining") and hasattr(each, "time_elapsed")]


def _ending(lightning: Any, budget: Budget) -> Any:
    class EndTheEpoch(lightning.Callback):  # type: ignore[misc]
        owes_a_save = False

        def on_train_batch_end(self, trainer: Any, *_: object) -> None:
            if budget.ends_epoch():
                trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = self.owes_a_save = True
                trainer.val_check_batch = float("inf")  # which validates after the last batch
                if trainer.check_val_every_n_epoch is not None:
                    trainer.check_val_every_n_epoch = 1

        def on_train_epoch_start(self, trainer: Any, *_: object) -> None:
            """For a ModelCheckpoint whose turn would have come later."""
            savers = [c for c in trainer.checkpoint_callbacks if getattr(c, "save_top_k", 0) and c.dirpath]
            is_saved = any(names.LIGHTNING_SAVED_AT.of(saver) == trainer.global_step for saver in savers)
            if self.owes_a_save and savers and not is_saved:
                path = os.path.join(savers[0].dirpath, f"trial-step={trainer.global_step}{savers[0].FILE_EXTENSION}")
                trainer.save_checkpoint(path, savers[0].save_weights_only)
                for saver in savers:
                    saver.best_model_path = saver.best_model_path or path
            self.owes_a_save = False

        on_train_end = on_train_epoch_start

    return EndTheEpoch()


def _idleness(trainer: Any, budget: Budget) -> tuple[str, str]:
    loop, way = trainer.fit_loop, _UNDER_STEPS if budget.limit is None and trainer.global_step else "To go on, "
    if not trainer.limit_train_batches:
        return "Its limit_train_batches is 0.", "Raise limit_train_batches."
    if not trainer.num_training_batches:
        return "Its training loader has no batch.", "Check the data set's length, and drop_last with the batch size."
    if 0 <= trainer.max_steps <= trainer.global_step:
        return f"It has already reached max_steps={trainer.max_steps}.", f"{way}build a Trainer with a larger one."
    if loop.max_epochs is not None and 0 <= loop.max_epochs <= loop.epoch_progress.current.processed:
        why = f"It has already reached max_epochs={loop.max_epochs}."
        if loop.epoch_loop.batch_progress.total.ready or not loop.max_epochs:
            return why, f"{way}raise the limit:\n    trainer.fit_loop.max_epochs += 1"
    if any((left := timer.time_remaining()) is not None and left <= 0 for timer in _timers(trainer)):
        return "It has already used up its max_time.", f"{way}build a Trainer with a longer one."
    if trainer.should_stop:
        return "It was told to stop before its first step.", "See which callback or hook sets trainer.should_stop."
    return (
        "Its loader gave no batch, or no optimizer was stepped for one.",
        "Check that the data is there, and that configure_optimizers returns an optimizer.",
    )
