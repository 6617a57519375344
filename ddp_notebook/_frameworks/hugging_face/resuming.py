"""Has `Trainer.train` save a checkpoint in its middle, or resume from it."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from ddp_notebook._internals import patching

_SAVE = """
import transformers


class SaveAtStep(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == {step}:
            self.usual, args.output_dir, control.should_save = args.output_dir, os.environ["NOTES"], True

    def on_save(self, args, *_, **__):
        args.output_dir = getattr(self, "usual", args.output_dir)


def saving(trainer, *args, train=transformers.Trainer.train, **kwargs):
    trainer.add_callback(SaveAtStep())
    return train(trainer, *args, **kwargs)


transformers.Trainer.train = saving"""
_RESUME = """
import transformers


def resuming(trainer, *args, train=transformers.Trainer.train, **kwargs):
    return train(trainer, os.path.join(os.environ["NOTES"], "checkpoint-{step}"))


transformers.Trainer.train = resuming"""


def source(step: int, *, is_resumed: bool) -> str:
    return (_RESUME if is_resumed else _SAVE).format(step=step)


def install(checkpoint: str, is_due: Callable[[], bool] | None) -> None:
    patching.when_imported("transformers.trainer", functools.partial(_install, checkpoint, is_due))


def _install(checkpoint: str, is_due: Callable[[], bool] | None, module: Any) -> None:
    trainings: list[None] = []

    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(trainer, *args, **kwargs)
        if not trainings and is_due is None:
            bound.arguments["resume_from_checkpoint"] = os.path.join(checkpoint, os.listdir(checkpoint)[0])
        elif not trainings and is_due:
            trainer.add_callback(_saver(module, checkpoint, is_due))
        trainings.append(None)
        return original(*bound.args, **bound.kwargs)

    patching.wrap((module.Trainer, "train"), train)


def _saver(module: Any, checkpoint: str, is_due: Callable[[], bool]) -> Any:
    class SaveForComparison(module.TrainerCallback):  # type: ignore[misc]
        usual: str | None = None

        def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
            if self.usual is None and is_due():
                self.usual, args.output_dir, control.should_save = args.output_dir, checkpoint, True

        def on_save(self, args: Any, *_: object, **__: object) -> None:
            args.output_dir = self.usual or args.output_dir

    return SaveForComparison()
