"""Keeps a trial out of the user's MLflow runs. Every client's reads and writes pass through one property."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import wrapt

_WRITES = re.compile(r"(log|set|delete|update|restore|record|rename|finalize|link|unlink|add|remove)_")
_OF_A_RUN = re.compile(r"log_(metric|param|batch|inputs|outputs)|(set|delete)_tag|\w+_run(_info)?$|record_")


def confine(*, is_quiet: bool, scratch: str) -> None:
    """In a rank. It writes only to runs that it made, and with `is_quiet` those are in `scratch`."""
    os.environ.pop("MLFLOW_RUN_ID", None)
    router = _Router(is_quiet, Path(scratch, f"mlflow-{os.getpid()}"))
    wrapt.register_post_import_hook(router.install, "mlflow.tracking._tracking_service.client")


class _Router:
    def __init__(self, is_quiet: bool, folder: Path) -> None:
        self._is_quiet, self._folder = is_quiet, folder
        self._made: set[str] = set()

    def install(self, module: Any) -> None:
        client = module.TrackingServiceClient
        store, repository = client.store.fget, client._get_artifact_repo

        def artifacts(own: Any, identifier: str, **named: Any) -> Any:
            found = repository(own, identifier, **named)
            return found if identifier in self._made else _Routed(lambda: found, _only_reading)

        client.store = property(lambda own: _Routed(functools.partial(store, own), self._call))
        client._get_artifact_repo = artifacts

    @functools.cached_property
    def _scratch_store(self) -> Any:
        from mlflow.store.tracking.file_store import FileStore

        with mock.patch.dict(os.environ, MLFLOW_ALLOW_FILE_STORE="true"):
            return FileStore(str(self._folder))

    def _call(self, real: Callable[[], Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name in ("create_run", "create_experiment", "create_logged_model"):
            if self._is_quiet and kwargs.get("experiment_id", "0") not in self._made | {"0"}:
                kwargs["experiment_id"] = "0"
            made = getattr(self._scratch_store if self._is_quiet else real(), name)(*args, **kwargs)
            self._made.add(made if isinstance(made, str) else getattr(made, "model_id", None) or made.info.run_id)
            return made
        subject = args[0] if args else kwargs.get("run_id") or next(iter(kwargs.values()), None)
        if isinstance(subject, str) and subject in self._made:
            return getattr(self._scratch_store if self._is_quiet else real(), name)(*args, **kwargs)
        if _OF_A_RUN.match(name) or self._is_quiet:
            found = _only_reading(real, name, *args, **kwargs)
            is_lookup = self._is_quiet and found is None and name == "get_experiment_by_name"
            return self._scratch_store.get_experiment_by_name(*args, **kwargs) if is_lookup else found
        return getattr(real(), name)(*args, **kwargs)


def _only_reading(real: Callable[[], Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    if not _WRITES.match(name):
        return getattr(real(), name)(*args, **kwargs)
    from mlflow.utils.async_logging.run_operations import RunOperations

    return RunOperations([]) if name.endswith("_async") else None


class _Routed:
    """Passes for a store or a repository, and hands each call to `route`."""

    def __init__(self, real: Callable[[], Any], route: Callable[..., Any]) -> None:
        self._real, self._route = real, route

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real(), name)
        return functools.partial(self._route, self._real, name) if callable(found) else found
