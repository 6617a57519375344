"""What a Lightning Trainer or module would write, with the public expression that leads to each piece."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any

from ddp_notebook._frameworks.base import Piece, Unavailable
from ddp_notebook._frameworks.lightning.names import is_trainer

_DUMP = "._checkpoint_connector.dump_checkpoint()"


def _modules(obj: Any) -> list[Piece]:
    if not is_trainer(obj):
        return [("", obj)]
    found = [(f".{name}", getattr(obj, name, None)) for name in ("lightning_module", "datamodule")]
    return [(suffix, module) for suffix, module in found if module is not None]


def hparams(obj: Any) -> Iterator[tuple[str, Any, Any]]:
    """For each value bound for hparams.yaml: the way to its mapping, its key, and the value."""
    for suffix, module in _modules(obj):
        # save_hyperparameters(logger=False) keeps them out of the file. It also stamps the name.
        if getattr(module, "_log_hyperparams", True) or not hasattr(module, "_hparams_name"):
            saved = module.hparams
            way = f"{suffix}.hparams" if isinstance(saved, Mapping) else f"{suffix}.hparams.__dict__"
            for key, value in (saved if isinstance(saved, Mapping) else vars(saved)).items():
                yield way, key, value.name if isinstance(value, enum.Enum) else value


def checkpoint(trainer: Any) -> list[Piece]:
    """The sections of the checkpoint that `trainer.save_checkpoint` would write."""
    dump = getattr(getattr(trainer, "_checkpoint_connector", None), "dump_checkpoint", None)
    if dump is None:
        raise Unavailable("This Lightning release builds checkpoints another way. Check torch.load's result instead.")
    if trainer.lightning_module is None:
        raise Unavailable("The Trainer has no model yet. Call trainer.strategy.connect(model), or fit for one step.")
    sections = dict(dump(False))
    pieces = [(".lightning_module.state_dict()", sections.pop("state_dict", None))]
    for suffix, module in _modules(trainer):
        pieces.append((f"{suffix}.hparams", sections.pop(module.CHECKPOINT_HYPER_PARAMS_KEY, None)))
    if trainer.datamodule is not None:
        pieces.append((".datamodule.state_dict()", sections.pop(type(trainer.datamodule).__qualname__, None)))
    for key, way in (("optimizer_states", ".optimizers[{}]"), ("lr_schedulers", ".lr_scheduler_configs[{}].scheduler")):
        pieces += [(f"{way.format(n)}.state_dict()", state) for n, state in enumerate(sections.pop(key, ()))]
    states = sections.get("callbacks", {})
    for n, callback in enumerate(trainer.callbacks):
        pieces.append((f".callbacks[{n}].state_dict()", states.pop(callback.state_key, None)))
    pieces += [(f"{_DUMP}[{key!r}]", value) for key, value in sections.items()]
    return [(way, value) for way, value in pieces if value is not None]


def contributors(trainer: Any) -> list[Piece]:
    """The objects whose hooks add to a checkpoint."""
    return _modules(trainer) + [(f".callbacks[{n}]", callback) for n, callback in enumerate(trainer.callbacks)]
