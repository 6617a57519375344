"""What a framework's Trainer is told of `steps=`, and may say back."""

from contextlib import AbstractContextManager
from typing import Protocol

BRIEF_BATCHES = 2  # of validation, as in Lightning's own sanity check


class Budget(Protocol):
    limit: int | None

    @property
    def is_spent(self) -> bool: ...

    def training(self, trainer: object, explain_idleness: "Explain") -> AbstractContextManager[None]:
        """Inside, the Trainer ends the training itself. `explain_idleness` is asked if it takes no step."""


class Explain(Protocol):
    def __call__(self) -> tuple[str, str]:
        """Why no step was taken, and the fix."""
