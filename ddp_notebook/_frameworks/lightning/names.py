"""Recognises Lightning's objects, from whichever of its two packages they are."""

from collections.abc import Sequence

from ddp_notebook._frameworks.base import loaded

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
TRAINERS = tuple(f"{package}.trainer.trainer:Trainer" for package in PACKAGES)
_MODULES = tuple(f"{package}:{name}" for package in PACKAGES for name in ("LightningModule", "LightningDataModule"))


def is_trainer(obj: object) -> bool:
    return issubclass(type(obj), loaded(TRAINERS))


def types_with_hparams() -> tuple[type, ...]:
    return loaded(TRAINERS + _MODULES)


def package_of_trainer(trainer: object) -> str:
    base = next(kind for kind in loaded(TRAINERS) if isinstance(trainer, kind))
    return base.__module__.removesuffix(".trainer.trainer")


def package_among(bases: Sequence[str]) -> str:
    """The package whose LightningModule is among a class's bases; empty if none's is."""
    homes = [base for base in bases if base.endswith(".LightningModule")]
    return next((name for name in PACKAGES for home in homes if home.startswith(name)), "")
