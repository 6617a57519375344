"""Makes a Hugging Face Trainer that was built in the notebook take part in the trial's process group."""

from typing import Any

import torch


def rebuild_arguments(arguments: Any, device: torch.device) -> None:
    """TrainingArguments look for peers once, when they are built, and cache the answer."""
    for cached in ("_setup_devices", "__cached__setup_devices"):
        vars(arguments).pop(cached, None)
    arguments.use_cpu = device.type == "cpu"
    if torch.distributed.is_initialized():
        arguments.ddp_backend = torch.distributed.get_backend()
    arguments.device  # noqa: B018 (reading it sets everything up again)


def join(trainer: Any) -> None:
    """Call it after `rebuild_arguments` on the Trainer's arguments."""
    trainer.create_accelerator_and_postprocess()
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
