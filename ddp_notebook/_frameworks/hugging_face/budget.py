"""Ends `Trainer.train` after a budget of steps, with a brief evaluation and one checkpoint."""

import functools
import itertools
from typing import Any

from ddp_notebook._frameworks.base import BRIEF_BATCHES, Budget
from ddp_notebook._internals import patching


def install(budget: Budget, *, is_quiet: bool) -> None:
    """With `is_quiet`, nothing is pushed to the Hub, where no undo would reach it."""
    patching.when_imported("transformers.trainer", functools.partial(_install, budget, is_quiet))


def _install(budget: Budget, is_quiet: bool, module: Any) -> None:
    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_quiet:
            trainer.args.push_to_hub = False
        with budget.training(trainer, functools.partial(_idleness, trainer)):
            if budget.limit is None:
                return original(trainer, *args, **kwargs)
            trainer.get_eval_dataloader = functools.partial(_brief_loader, trainer, trainer.get_eval_dataloader)
            trainer.add_callback(ending := _ending(module, budget))
            try:
                return original(trainer, *args, **kwargs)
            finally:
                trainer.remove_callback(ending)
                del trainer.get_eval_dataloader

    patching.wrap((module.Trainer, "train"), train)
    for method in ("init_hf_repo", "push_to_hub") if is_quiet else ():
        patching.replace((module.Trainer, method), lambda *args, **kwargs: None)


def _ending(module: Any, budget: Budget) -> Any:
    class EndAfterSteps(module.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
            if budget.is_spent:
                control.should_training_stop = True
                control.should_log = args.logging_strategy != "no"
                control.should_evaluate = args.eval_strategy != "no"
                control.should_save = args.save_strategy != "no"

        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
            if budget.is_spent:
                control.should_log = control.should_evaluate = control.should_save = False

    return EndAfterSteps()


def _brief_loader(trainer: Any, make: Any, eval_dataset: Any = None) -> Any:
    """The data set is cut, not the loader, so that the Trainer's counts of samples stay true."""
    import torch

    whole = trainer.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
    whole = trainer.eval_dataset if whole is None else whole
    size = BRIEF_BATCHES * trainer.args.eval_batch_size * trainer.args.world_size
    if whole is None:
        return make(eval_dataset)
    vars(trainer).pop("_eval_dataloaders", None)
    if isinstance(whole, torch.utils.data.IterableDataset) or not hasattr(whole, "__len__"):
        return make(whole.take(size) if hasattr(whole, "take") else list(itertools.islice(whole, size)))
    rows = range(min(size, len(whole)))
    return make(whole.select(rows) if hasattr(whole, "select") else torch.utils.data.Subset(whole, rows))


def _idleness(trainer: Any) -> tuple[str, str]:
    state = trainer.state
    if 0 < state.max_steps <= state.global_step:
        return f"Its checkpoint has already taken all {state.max_steps} steps.", "Raise max_steps or num_train_epochs."
    if not state.max_steps and not trainer.args.num_train_epochs:
        return "Its num_train_epochs is 0.", "Raise num_train_epochs, or set max_steps."
    return (
        "Its training data gave no batch.",
        "Check the data set's length, and dataloader_drop_last with the batch size.",
    )
