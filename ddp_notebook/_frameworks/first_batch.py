"""Takes the model and first batch out of a Trainer's call: Lightning 2 has no DataParallel strategy to run it with."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from ddp_notebook._frameworks.lightning import module


def model_and_batch(
    target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[nn.Module, tuple[Any, ...], Mapping[str, Any]] | None:
    """None where `target` is neither Lightning's `trainer.fit` nor Hugging Face's `trainer.train`."""
    trainer: Any = getattr(target, "__self__", None)
    name = getattr(target, "__name__", "")
    if name == "train" and any(base.__module__ == "transformers.trainer" for base in type(trainer).__mro__):
        return trainer.model, (), dict(next(iter(trainer.get_train_dataloader())))
    if name != "fit" or trainer is None:
        return None
    given = inspect.signature(target).bind(*args, **kwargs).arguments
    model: Any = given.get("model")
    package = module.package_of(model)
    if package is None or not isinstance(trainer, package.Trainer):
        return None
    trainer.strategy.connect(model)
    loaders = given.get("train_dataloaders")
    source = given.get("datamodule", loaders if isinstance(loaders, package.LightningDataModule) else None)
    if source is not None or loaders is None:
        source = model if source is None else source
        source.trainer = trainer
        source.prepare_data()
        source.setup("fit")
        loaders = source.train_dataloader()
    combined = package.utilities.CombinedLoader
    batch, *_ = next(iter(loaders if isinstance(loaders, combined) else combined(loaders, "max_size_cycle")))
    return model, (batch,), {}
