"""Keeps a trial out of the user's Weights & Biases runs."""

import functools
import inspect
import json
import os
import re
import secrets
import sys
from collections.abc import Callable
from typing import Any

from ddp_notebook._internals import names, patching
from ddp_notebook._internals.lookup import Name
from ddp_notebook._remote import graphql
from ddp_notebook._remote.diversion import Diversion, only_reads

# They lead a process to a run that exists: the caller's service, an id to resume, or a sweep.
VARIABLES = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_RESUME_FROM", "WANDB_SWEEP_ID")
_MUTATION = re.compile(r"(^|\})\s*mutation\b", re.MULTILINE)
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


def confine(diversion: Diversion) -> None:
    """Any run that this process starts is a new one, and in a quiet trial reports nothing."""
    if diversion.is_quiet:
        os.environ["WANDB_MODE"] = "disabled"
    # The folder that runs are written to may be imported under this name too.
    patching.wrap(Name("wandb:init", optional=True), functools.partial(_init, diversion))
    patching.wrap(names.WANDB_API_REQUEST, functools.partial(_request, diversion))


def carry_on(config: dict[str, Any]) -> None:
    """The caller has a run under way, and the code may call `wandb.log`, trusting that it is there."""
    patching.when_imported("wandb", lambda wandb: hasattr(wandb, "init") and stand_in(config))


def _init(diversion: Diversion, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    wandb, kwargs = sys.modules["wandb"], inspect.signature(original).bind(*args, **kwargs).arguments
    if _stand_ins and wandb.run is _stand_ins[0]:
        wandb.finish()
    settings = kwargs.get("settings")
    if isinstance(settings, dict):
        kwargs["settings"] = {key: value for key, value in settings.items() if key != "resume_from"}
    elif settings is not None:
        settings.resume_from = None
    own = {"id": secrets.token_hex(4), "resume_from": None}
    if kwargs.get("resume") or os.environ.get("WANDB_RESUME") or getattr(settings, "resume", None):
        own["resume"] = "allow"
    run = original(**kwargs | own | ({"mode": "disabled"} if diversion.is_quiet else {}))
    if diversion.is_quiet or run.settings.mode in ("online", "shared"):
        diversion.diverts("a run in Weights & Biases", is_report=True)
    return run


def _request(diversion: Diversion, original: Callable[..., Any], link: Any, request: Any, **options: Any) -> Any:
    """`wandb.Api` and sweeps ask wandb's native service, which then talks to the server."""
    kind = next((field.name for field, _ in request.ListFields() if field.name != "api_id"), "")
    if kind == "graphql_request":
        is_read = not _MUTATION.search(request.graphql_request.query)
    else:
        is_read = only_reads(kind) or kind in ("auth_request", "features_request", "open_telemetry_request")
    if is_read or not diversion.diverts("Weights & Biases", is_report=True):
        return original(link, request, **options)
    response = sys.modules[type(request).__module__].ApiResponse()
    if kind == "graphql_request":
        response.graphql_response.data_json = json.dumps(graphql.blank_answer(request.graphql_request.query))
    return response


def _config(values: dict[str, Any]) -> Any:
    import wandb

    config: Any = wandb.sdk.wandb_config.Config()
    config.update(values)
    return config


def _is(obj: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(obj), kind)
