"""Recognises training frameworks' objects without importing a framework that the user has not."""

import sys

_LIGHTNING_TRAINERS = ("lightning.pytorch.trainer.trainer:Trainer", "pytorch_lightning.trainer.trainer:Trainer")
_HUGGING_FACE_TRAINERS = ("transformers.trainer:Trainer",)
_HUGGING_FACE_ARGUMENTS = ("transformers.training_args:TrainingArguments",)
_LAUNCHERS = (
    "accelerate.accelerator:Accelerator",
    "lightning.fabric.fabric:Fabric",
    "lightning_fabric.fabric:Fabric",
)


def lightning_trainers() -> tuple[type, ...]:
    return _loaded(_LIGHTNING_TRAINERS)


def hugging_face_trainers() -> tuple[type, ...]:
    return _loaded(_HUGGING_FACE_TRAINERS)


def trainers() -> tuple[type, ...]:
    return _loaded(_LIGHTNING_TRAINERS + _HUGGING_FACE_TRAINERS)


def hugging_face_arguments() -> tuple[type, ...]:
    return _loaded(_HUGGING_FACE_ARGUMENTS)


def launchers() -> tuple[type, ...]:
    """Types that settle on a world size when they are built, and cannot be told otherwise later."""
    return _loaded(_LAUNCHERS)


def process_bound_types() -> tuple[type, ...]:
    """Types whose instances remember that they were built in a process with no peers."""
    return _loaded(_LIGHTNING_TRAINERS + _HUGGING_FACE_TRAINERS + _HUGGING_FACE_ARGUMENTS + _LAUNCHERS)


def announce_rank(rank: int, local_rank: int) -> None:
    """These modules read the rank once, on import, which for a preloaded one was before it was known."""
    for module, value in (
        ("lightning_utilities.core.rank_zero", rank),
        ("lightning.fabric.utilities.rank_zero", rank),
        ("lightning_fabric.utilities.rank_zero", rank),
        ("torchmetrics.utilities.prints", local_rank),
    ):
        if guard := getattr(sys.modules.get(module), "rank_zero_only", None):
            guard.rank = value


def _loaded(names: tuple[str, ...]) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for module, name in (entry.split(":") for entry in names))
    return tuple(kind for kind in found if isinstance(kind, type))
