"""The Trainer of transformers."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ddp_notebook._frameworks.base import Budget, Decisions, FirstBatch, Framework, Place, loaded
from ddp_notebook._frameworks.hugging_face import budget as budgets
from ddp_notebook._frameworks.hugging_face import resuming
from ddp_notebook._frameworks.hugging_face import trainer as trainers
from ddp_notebook._internals import patching


class HuggingFace(Framework):
    packages = {"transformers": "transformers"}
    companions = ("accelerate", "tokenizers")
    trainers = ("transformers.trainer:Trainer",)
    settings = ("transformers.training_args:TrainingArguments",)

    def stand_ins(self, trainer: Any) -> dict[int, object]:
        return trainers.stand_ins(trainer)

    def is_left_behind(self, path: str) -> bool:
        return trainers.is_left_behind(path)

    def look_for_gpus_again(self) -> None:
        answers = sys.modules.get("transformers.utils.import_utils")
        for name, answer in vars(answers).items() if answers else ():
            if name.startswith("is_torch_") and hasattr(answer, "cache_clear"):
                answer.cache_clear()

    def count_steps(self, budget: Budget, *, is_quiet: bool) -> None:
        budgets.install(budget, is_quiet=is_quiet)

    def hear_of_device_choices(self, on_choice: Callable[[str], None]) -> None:
        def settle(original: Callable[[Any], None], arguments: Any) -> None:
            if not arguments.use_cpu:
                on_choice("transformers")
            original(arguments)

        patching.wrap("transformers.training_args:TrainingArguments.__post_init__", settle)

    def tell_of_decisions(self, decisions: Decisions) -> None:
        def steer(original: Callable[..., None], control: object, flag: str, value: object) -> None:
            if value is True and flag.startswith("should_"):
                decisions.steered(flag)
            original(control, flag, value)

        patching.wrap("transformers.trainer_callback:TrainerControl.__setattr__", steer)

    def break_training(self, checkpoint: str, is_due: Callable[[], bool] | None) -> None:
        resuming.install(checkpoint, is_due)

    def source_for_resuming(self, code: str, step: int, *, is_resumed: bool) -> str | None:
        return resuming.source(step, is_resumed=is_resumed) if ".train(" in code and "Trainer" in code else None

    def adapt(self, shipped: Sequence[Any], place: Place) -> None:
        arguments = loaded(self.settings)
        for found in shipped:
            if isinstance(found, arguments):
                trainers.rebuild_arguments(found, place.device.type)
        for found in shipped:
            if not isinstance(found, arguments):
                trainers.join(found)

    def outcome(self, trainer: Any) -> dict[str, Any]:
        return trainers.outcome(trainer)

    def first_batch(self, method: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> FirstBatch | None:
        if method.__name__ != "train":
            return None
        return method.__self__.model, (), dict(next(iter(method.__self__.get_train_dataloader())))
