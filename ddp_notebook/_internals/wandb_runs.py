"""Keeps a trial out of the user's Weights & Biases runs."""

import functools
import inspect
import os
import secrets
import sys
from typing import Any

import wrapt

# They lead a process to a run that exists: the caller's service, an id to resume, or a sweep.
_VARIABLES = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_RESUME_FROM", "WANDB_SWEEP_ID")
_stand_ins: list[Any] = []


def live_run() -> Any:
    return getattr(sys.modules.get("wandb"), "__dict__", {}).get("run")


def reduce(obj: Any) -> Any:
    """A run would attach to the caller's. None for any other object."""
    if _is(obj, "wandb.sdk.wandb_run", "Run"):
        return stand_in, (obj.config.as_dict(), obj.id, obj.name)
    return (_config, (obj.as_dict(),)) if _is(obj, "wandb.sdk.wandb_config", "Config") else None


def stand_in(config: dict[str, Any], run_id: str | None = None, name: str | None = None) -> Any:
    """A run that takes every call and reports nothing. It becomes `wandb.run`."""
    import wandb

    if not _stand_ins:
        _stand_ins.append(wandb.sdk.wandb_init.init(mode="disabled", id=run_id, name=name))
    _stand_ins[0].config.update(config, allow_val_change=True)
    return _stand_ins[0]


def confine(*, is_quiet: bool, live_config: dict[str, Any] | None) -> None:
    """In a rank. Any run that it starts is a new one, and with `is_quiet` reports nothing."""
    for name in _VARIABLES:
        os.environ.pop(name, None)
    if is_quiet:
        os.environ["WANDB_MODE"] = "disabled"
    wrapt.register_post_import_hook(functools.partial(_confine, is_quiet, live_config), "wandb")


def _confine(is_quiet: bool, live_config: dict[str, Any] | None, wandb: Any) -> None:
    if not hasattr(wandb, "init"):  # the folder that runs are written to, imported as a namespace package
        return
    original = wandb.init

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        kwargs = inspect.signature(original).bind(*args, **kwargs).arguments
        if _stand_ins and wandb.run is _stand_ins[0]:
            wandb.finish()
        settings = kwargs.get("settings")
        if isinstance(settings, dict):
            kwargs["settings"] = {key: value for key, value in settings.items() if key != "resume_from"}
        elif settings is not None:
            settings.resume_from = None
        own = {"id": secrets.token_hex(4), "resume_from": None} | ({"mode": "disabled"} if is_quiet else {})
        if kwargs.get("resume") or os.environ.get("WANDB_RESUME") or getattr(settings, "resume", None):
            own["resume"] = "allow"
        return original(**kwargs | own)

    wandb.init = init
    if live_config is not None:  # the code may call wandb.log, trusting that a run is there
        stand_in(live_config)


def _config(values: dict[str, Any]) -> Any:
    import wandb

    config: Any = wandb.sdk.wandb_config.Config()
    config.update(values)
    return config


def _is(obj: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(obj), kind)
