"""Makes a Hugging Face Trainer that was built in the notebook take part in the trial's process group."""

import re
from typing import Any

from ddp_notebook._internals import names


def stand_ins(trainer: Any) -> dict[int, object]:
    """By id, what to ship in place of the parts that tie a Trainer to this process. `join` and `train` rebuild them."""
    handler = trainer.callback_handler
    parts = [
        trainer.accelerator,
        getattr(trainer, "gather_function", None),
        handler.train_dataloader,
        handler.eval_dataloader,
    ]
    parts += getattr(trainer, "_eval_dataloaders", {}).values()
    if getattr(trainer, "_created_lr_scheduler", False):
        parts.append(trainer.lr_scheduler)
    replaced: dict[int, object] = {id(part): None for part in parts if part is not None}
    if type(trainer.optimizer).__name__ == "AcceleratedOptimizer":
        replaced[id(trainer.optimizer)] = trainer.optimizer.optimizer
    return replaced


def is_left_behind(path: str) -> bool:
    """Whether a path from a Trainer runs through one of the parts that `stand_ins` replaces."""
    return bool(re.search(r"\.(accelerator|gather_function|optimizer\.step|(train|_?eval)_dataloaders?)\b", path))


def rebuild_arguments(arguments: Any, device_type: str) -> None:
    """TrainingArguments look for peers once, when they are built, and cache the answer."""
    import torch

    for cached in ("_setup_devices", "__cached__setup_devices"):
        vars(arguments).pop(cached, None)
    arguments.use_cpu = device_type == "cpu"
    if torch.distributed.is_initialized():
        arguments.ddp_backend = "nccl" if "nccl" in torch.distributed.get_backend() else "gloo"
    arguments.device  # noqa: B018 (reading it sets everything up again)


def join(trainer: Any) -> None:
    """Call it after `rebuild_arguments` on the Trainer's arguments."""
    trainer.create_accelerator_and_postprocess()
    vars(trainer).pop("_eval_dataloaders", None)
    vars(trainer.model).pop("_is_accelerate_prepared", None)
    names.TRAINER_BATCH_SIZE.put(trainer, trainer.args.train_batch_size)  # the notebook's was for all of its GPUs
    trainer.model_wrapped = trainer.model
    if trainer.place_model_on_device:
        trainer.model.to(trainer.args.device)
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    _replace_notebook_callback(trainer)


def outcome(trainer: Any) -> dict[str, Any]:
    history = list(trainer.state.log_history)
    return {
        "state_dict": trainer.model.state_dict(),
        "metrics": {name: value for entry in history for name, value in entry.items()},
        "log_history": history,
    }


def _replace_notebook_callback(trainer: Any) -> None:
    """The notebook's progress table needs a browser, and a rank only has a log."""
    from transformers import ProgressCallback

    callbacks = trainer.callback_handler.callbacks
    for index, callback in enumerate(callbacks):
        if type(callback).__name__ == "NotebookProgressCallback":
            callbacks[index] = ProgressCallback()
