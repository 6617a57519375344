"""Keeps a trial out of the user's MLflow runs. Every client gets its stores and artifacts from three registries."""

import contextlib
import functools
import inspect
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import wrapt

from ddp_notebook._internals import names, patching
from ddp_notebook._remote.diversion import Diversion, guarded, only_reads
from ddp_notebook._remote.http import HttpReply, HttpRequest
from ddp_notebook._remote.mlflow_registry import ModelRegistry

VARIABLES = ("MLFLOW_RUN_ID",)  # it leads a process to a run that exists
_OF_A_RUN = re.compile(r"log_(metric|param|batch|inputs|outputs)|(set|delete)_tag|\w+_run(_info)?$|record_")
_HARMLESS = re.compile(r"(supports|validate|resolve|filter|flush|end_async|shut_down_async|for)_")
_CREATING = ("create_run", "create_experiment", "create_logged_model")
_PLACE = "a run in MLflow"


def confine(diversion: Diversion) -> None:
    """This process writes only to runs that the trial made, and those of a quiet one are in a folder of its own."""
    tracking, registry = _Tracking(diversion), ModelRegistry(diversion)

    def routing(route: Callable[..., Any]) -> Callable[..., Any]:
        return lambda original, *args, **kwargs: _Routed(original(*args, **kwargs), route)

    patching.wrap(names.MLFLOW_TRACKING_STORE, routing(tracking.call))
    patching.wrap(names.MLFLOW_REGISTRY, routing(registry.call))
    patching.wrap(names.MLFLOW_ARTIFACTS, routing(tracking.call_for_artifacts))
    patching.wrap(names.MLFLOW_ARTIFACTS_OF_A_RUN, tracking.artifacts_of)


class _Routed(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Passes for a store or a repository, and hands each call that may read or write to `route`."""

    def __init__(self, real: Any, route: Callable[..., Any]) -> None:
        super().__init__(real)
        self._self_route = route

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if not inspect.ismethod(found) or _HARMLESS.match(name):
            return found
        return wrapt.FunctionWrapper(found, functools.partial(self._self_call, name))

    def _self_call(self, name: str, method: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        with guarded():
            return self._self_route(self.__wrapped__, name, *args, **kwargs)


class _Tracking:
    def __init__(self, diversion: Diversion) -> None:
        self._diversion, self._folder = diversion, Path(diversion.policy.trackers, "mlflow")
        self._sent: set[str] = set()  # what this process has made on the real store

    def call(self, real: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        subject = args[0] if args else kwargs.get("run_id") or next(iter(kwargs.values()), None)
        if name in _CREATING:
            return self._create(real, name, subject, args, kwargs)
        if self._is_ours(subject):
            return getattr(self._store, name)(*args, **kwargs)
        if name in ("get_experiment_by_name", "search_runs") and (self._folder / "runs").exists():
            return self._look_in_both(real, name, subject, args, kwargs)
        if only_reads(name) or self._was_sent(subject):
            return getattr(real, name)(*args, **kwargs)
        if self._diverts(real) or _OF_A_RUN.match(name):
            return subject if name == "start_trace" else _nothing(name)
        return getattr(real, name)(*args, **kwargs)

    def artifacts_of(self, original: Callable[..., Any], client: Any, identifier: str, **named: Any) -> Any:
        found = original(client, identifier, **named)
        if self._was_sent(identifier) or self._diversion.is_quiet:
            return found
        return _Routed(found, _only_reading)

    def call_for_artifacts(self, real: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """What a quiet trial adds to a run that exists lies in a folder named after the run's."""
        from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

        uri = urllib.parse.urlsplit(real.artifact_uri)
        is_ours = Path(urllib.parse.unquote(uri.path)).is_relative_to(self._folder)
        if is_ours or not self._diversion.is_quiet or uri.scheme in ("runs", "models"):  # those two ask another
            return getattr(real, name)(*args, **kwargs)
        folder = self._folder / "artifacts" / os.path.normpath(f"/{uri.scheme}/{uri.netloc}/{uri.path}").lstrip("/")
        ours = getattr(LocalArtifactRepository(str(folder)), name, None)
        if not only_reads(name):
            self._diversion.diverts(_PLACE, is_report=True)
            return ours(*args, **kwargs) if ours else None
        path = folder / ((args[0] if args else kwargs.get("artifact_path") or kwargs.get("path")) or "")
        if not ours or not path.exists():
            return getattr(real, name)(*args, **kwargs)
        if name == "list_artifacts":
            both = (*getattr(real, name)(*args, **kwargs), *ours(*args, **kwargs))
            return sorted({each.path: each for each in both}.values(), key=lambda each: each.path)
        return ours(*args, **kwargs)

    def _create(self, real: Any, name: str, subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_diverted = self._diverts(real)
        if is_diverted and name != "create_experiment":
            self._have_experiment(kwargs.get("experiment_id", subject) or "0")
        if is_diverted and name == "create_experiment":  # without the place for artifacts, which may be a bucket
            args, kwargs = (), {"name": kwargs.get("name", subject), "tags": kwargs.get("tags")}
        with self._locked() if is_diverted else contextlib.nullcontext():
            made = getattr(self._store if is_diverted else real, name)(*args, **kwargs)
        identifier = made if isinstance(made, str) else getattr(made, "model_id", None) or made.info.run_id
        if is_diverted or self._diversion.policy.undoes != "never":  # for the trial's other processes
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{'made' if is_diverted else 'sent'}-{identifier}").touch()
        self._sent |= set() if is_diverted else {identifier}
        return made

    def _look_in_both(self, real: Any, name: str, subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "get_experiment_by_name":
            return real.get_experiment_by_name(*args, **kwargs) or self._store.get_experiment_by_name(*args, **kwargs)
        asked = inspect.signature(real.search_runs).bind(*args, **kwargs).arguments
        every = list(map(str, asked["experiment_ids"]))
        ours = [each for each in every if (self._folder / "runs" / each).exists() and not asked.get("page_token")]
        found = self._store.search_runs(**asked | {"experiment_ids": ours, "page_token": None})
        if theirs := [each for each in every if not self._is_ours(each)]:
            found.extend(page := real.search_runs(**asked | {"experiment_ids": theirs}))
            found.token = page.token
        return found

    def _diverts(self, real: Any) -> bool:
        """A store in local files is not remote, so the result need not speak of it."""
        is_local = hasattr(real, "root_directory") or str(getattr(real, "db_uri", "")).startswith("sqlite")
        return self._diversion.is_quiet if is_local else self._diversion.diverts(_PLACE, is_report=True)

    def _is_ours(self, subject: object) -> bool:
        return isinstance(subject, str) and os.path.exists(self._folder / f"made-{subject}")

    def _was_sent(self, subject: object) -> bool:
        return isinstance(subject, str) and (subject in self._sent or os.path.exists(self._folder / f"sent-{subject}"))

    def _have_experiment(self, identifier: str) -> None:
        """A run that is resumed must be in the active experiment, so the real one's id is kept."""
        with self._locked():
            if not (self._folder / "runs" / str(identifier)).exists():
                names.MLFLOW_CREATE_EXPERIMENT.of(self._store)(f"copy of {identifier}", str(identifier), None, None)

    @functools.cached_property
    def _store(self) -> Any:
        from unittest import mock

        from mlflow.store.tracking.file_store import FileStore

        with mock.patch.dict(os.environ, MLFLOW_ALLOW_FILE_STORE="true"):
            return FileStore(str(self._folder / "runs"))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        import fcntl

        self._folder.mkdir(parents=True, exist_ok=True)
        with open(self._folder / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _only_reading(real: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(real, name)(*args, **kwargs) if only_reads(name) else _nothing(name)


def _nothing(name: str) -> Any:
    from mlflow.utils.async_logging.run_operations import RunOperations

    return RunOperations([]) if name.endswith("_async") else None


class MlflowApi:
    """For what goes past the stores."""

    def __init__(self, diversion: Diversion) -> None:
        self._diversion = diversion

    def knows(self, request: HttpRequest) -> bool:
        return "mlflow-python-client" in request.headers.get("user-agent", "")

    def answer(self, request: HttpRequest) -> HttpReply | None:
        is_let_through = request.is_guarded or request.is_plain_read
        if is_let_through or only_reads(urllib.parse.urlsplit(request.url).path.rpartition("/")[2]):
            return None
        return HttpReply.of({}) if self._diversion.diverts("MLflow", is_report=True) else None
