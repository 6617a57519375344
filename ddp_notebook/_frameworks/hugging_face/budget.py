"""Has `Trainer.train` evaluate, save and end its epoch at the last step. It goes by its own counts."""

import functools
from typing import Any

from ddp_notebook._frameworks.base import Budget
from ddp_notebook._internals import names, patching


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
            trainer.add_callback(ending := _ending(module, budget))
            try:
                return original(trainer, *args, **kwargs)
            finally:
                trainer.remove_callback(ending)

    def run_epoch(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if not budget.run_epoch(lambda: original(trainer, *args, **kwargs)):
            trainer.control.should_training_stop = True

    if budget.limit is not None:
        patching.wrap(names.HUGGING_FACE_EPOCH, run_epoch)
    patching.wrap((module.Trainer, "train"), train)
    for method in ("init_hf_repo", "push_to_hub") if is_quiet else ():
        patching.replace((module.Trainer, method), lambda *args, **kwargs: None)


def _ending(module: Any, budget: Budget) -> Any:
    class EndTheEpoch(module.TrainerCallback):  # type: ignore[misc]
        has_ended = False

        def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
            if budget.ends_epoch():
                control.should_epoch_stop = self.has_ended = True
                control.should_log = args.logging_strategy != "no"
                control.should_evaluate = args.eval_strategy != "no"
                control.should_save = args.save_strategy != "no"

        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
            if self.has_ended:
                control.should_log = control.should_evaluate = control.should_save = False
                if not (names.HUGGING_FACE_EPOCH.is_there or control.should_training_stop):
                    control.should_training_stop = True
                    budget.stop_trainer()

    return EndTheEpoch()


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
