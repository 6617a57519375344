"""Answers for MLflow's model registry as if it had taken the trial's models, versions and aliases."""

import contextlib
import inspect
import time
from typing import Any

from ddp_notebook._remote.diversion import Diversion, only_reads
from ddp_notebook._remote.journal import RemoteJournal

_VERSION_FIELDS = ("creation_timestamp", "description", "current_stage", "source", "run_id", "model_id")
_ADDING = ("create_", "copy_", "link_")


class ModelRegistry:
    def __init__(self, diversion: Diversion) -> None:
        self._diversion = diversion

    def call(self, real: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        function, diversion = getattr(real, method), self._diversion
        if diversion.policy.undoes == "never" and not diversion.is_quiet:
            return function(*args, **kwargs)
        asked = inspect.signature(function).bind(*args, **kwargs).arguments
        model = _RegisteredModel(diversion.journal, real, asked.get("name") or asked.get("dst_name") or "")
        if only_reads(method):
            is_ours = diversion.journal.touches(model.url)
        elif method.startswith("_"):  # it waits for a version to be ready
            is_ours = diversion.is_quiet
        else:
            replaces = not method.startswith(_ADDING) and not model.was_made_by_the_trial(asked.get("version"), method)
            url = f"{method} of {model.url}" if replaces else model.url
            is_ours = diversion.diverts(url, replaces=replaces, is_report=True)
        if is_ours and hasattr(model, method) and not method.startswith("_"):
            return getattr(model, method)(**asked)
        if is_ours and not only_reads(method):
            return None
        answer = function(*args, **kwargs)
        if method in ("create_registered_model", "create_model_version", "copy_model_version"):
            diversion.journal.put(f"made {model.url}/{getattr(answer, 'version', 'new')}")
        return answer


class _RegisteredModel:
    """Its public methods have the names and arguments of a store's."""

    def __init__(self, journal: RemoteJournal, real: Any, name: str) -> None:
        self._journal, self._real, self._name, self.url = journal, real, name, f"models:/{name}".rstrip("/")

    def was_made_by_the_trial(self, version: object, method: str) -> bool:
        """An alias is taken from the version that had it, so only a new model's are the trial's own."""
        is_own_version = "alias" not in method and self._journal.knows(f"made {self.url}/{version}")
        return is_own_version or self._journal.knows(f"made {self.url}/new")

    def create_registered_model(self, **asked: Any) -> Any:
        from mlflow.exceptions import MlflowException
        from mlflow.protos.databricks_pb2 import RESOURCE_ALREADY_EXISTS

        if self._journal.get(self.url) or self._real_model():
            raise MlflowException(f"Registered Model (name={self._name}) already exists.", RESOURCE_ALREADY_EXISTS)
        self._journal.put(self.url, description=asked.get("description"))
        for tag in asked.get("tags") or ():
            self.set_registered_model_tag(tag)
        return self.get_registered_model()

    def get_registered_model(self, **_: Any) -> Any:
        from mlflow.entities.model_registry import RegisteredModel, RegisteredModelAlias, RegisteredModelTag

        made = self._journal.get(self.url)
        model = RegisteredModel(self._name, **made.facts) if made else self._real.get_registered_model(self._name)
        aliases = (model.aliases or {}) | self._aliases()
        return RegisteredModel(
            self._name,
            model.creation_timestamp,
            description=model.description,
            latest_versions=self.get_latest_versions(),
            tags=[RegisteredModelTag(key, value) for key, value in self._tags(model).items()],
            aliases=[RegisteredModelAlias(alias, version) for alias, version in aliases.items() if version],
        )

    def _tags(self, model: Any) -> dict[str, str]:
        """`tags` leaves out the one that marks a prompt."""
        ours = self._journal.under(f"{self.url}/tags/")
        return dict(vars(model).get("_tags", model.tags)) | {
            key: tag.facts["value"] for key, tag in ours.items() if tag
        }

    def set_registered_model_tag(self, tag: Any, **_: Any) -> None:
        self._journal.put(f"{self.url}/tags/{tag.key}", value=tag.value)

    def create_model_version(self, **asked: Any) -> Any:
        number = str(max((int(each.version) for each in self.get_latest_versions()), default=0) + 1)
        fields = {key: asked[key] for key in _VERSION_FIELDS if key in asked}
        fields |= {"creation_timestamp": int(time.time() * 1000), "current_stage": "None"}
        tags = {tag.key: tag.value for tag in asked.get("tags") or ()}
        self._journal.put(f"{self.url}/versions/{number}", tags=tags, is_new=True, **fields)
        return self.get_model_version(number)

    def copy_model_version(self, src_mv: Any, **_: Any) -> Any:
        return self.create_model_version(source=f"models:/{src_mv.name}/{src_mv.version}", run_id=src_mv.run_id)

    def get_model_version(self, version: Any, **_: Any) -> Any:
        from mlflow.entities.model_registry import ModelVersion, ModelVersionTag

        fields = self._fields(version)
        tags = [ModelVersionTag(key, value) for key, value in fields["tags"].items()]
        aliases = [alias for alias, number in self._aliases().items() if number == str(version)]
        aliases += [alias for alias in fields.get("aliases", ()) if alias not in self._aliases()]
        known = {key: fields[key] for key in _VERSION_FIELDS if fields.get(key) is not None}
        return ModelVersion(self._name, str(version), **{"creation_timestamp": 0} | known, tags=tags, aliases=aliases)

    def get_latest_versions(self, stages: list[str] | None = None, **_: Any) -> list[Any]:
        real = self._real_model()
        found = {str(each.version): each for each in (real and real.latest_versions) or ()}
        found |= {number: self.get_model_version(number) for number in self._journal.under(f"{self.url}/versions/")}
        latest = {each.current_stage.lower(): each for _, each in sorted(found.items(), key=lambda each: int(each[0]))}
        return [each for stage, each in latest.items() if not stages or stage in map(str.lower, stages)]

    def search_model_versions(self, **asked: Any) -> Any:
        from mlflow.utils.search_utils import SearchModelVersionUtils

        ours = []
        for key in self._journal.under("models:/"):
            name, is_version, number = key.rpartition("/versions/")
            ours += [_RegisteredModel(self._journal, self._real, name).get_model_version(number)] if is_version else []
        page = self._real.search_model_versions(**asked)
        keys = {(each.name, each.version) for each in ours}
        page[:] = [each for each in page if (each.name, str(each.version)) not in keys]
        page[:0] = [] if asked.get("page_token") else SearchModelVersionUtils.filter(ours, asked.get("filter_string"))
        return page

    def get_model_version_download_uri(self, version: Any, **_: Any) -> Any:
        if not (fields := self._fields(version)).get("is_new"):
            return self._real.get_model_version_download_uri(self._name, version)
        return fields["source"]

    def update_model_version(self, version: Any, description: str, **_: Any) -> Any:
        return self._change(version, description=description)

    def transition_model_version_stage(self, version: Any, stage: str, **_: Any) -> Any:
        return self._change(version, current_stage=stage.capitalize())

    def set_model_version_tag(self, version: Any, tag: Any, **_: Any) -> None:
        self._change(version, tags=self._fields(version)["tags"] | {tag.key: tag.value})

    def set_registered_model_alias(self, alias: str, version: Any, **_: Any) -> None:
        self._journal.put(f"{self.url}/aliases/{alias}", version=str(version))

    def delete_registered_model_alias(self, alias: str, **_: Any) -> None:
        self._journal.put(f"{self.url}/aliases/{alias}", version="")

    def get_model_version_by_alias(self, alias: str, **_: Any) -> Any:
        from mlflow.exceptions import MlflowException

        if (version := self._aliases().get(alias)) == "":
            raise MlflowException.invalid_parameter_value(f"Registered model alias {alias} not found.")
        if alias.lower() == "latest":
            return max(self.get_latest_versions(), key=lambda each: int(each.version))
        return self.get_model_version(version or self._real.get_model_version_by_alias(self._name, alias).version)

    def _aliases(self) -> dict[str, str]:
        found = self._journal.under(f"{self.url}/aliases/")
        return {alias: copy.facts["version"] for alias, copy in found.items() if copy}

    def _fields(self, version: Any) -> dict[str, Any]:
        if copy := self._journal.get(f"{self.url}/versions/{version}"):
            return copy.facts
        real = self._real.get_model_version(self._name, version)
        fields = {key: getattr(real, key, None) for key in _VERSION_FIELDS}
        return fields | {"tags": dict(real.tags), "aliases": list(real.aliases)}

    def _change(self, version: Any, **changes: Any) -> Any:
        self._journal.put(f"{self.url}/versions/{version}", **self._fields(version) | changes)
        return self.get_model_version(version)

    def _real_model(self) -> Any:
        """None where the registry has no such model."""
        from mlflow.exceptions import MlflowException

        with contextlib.suppress(MlflowException):
            return None if self._journal.get(self.url) else self._real.get_registered_model(self._name)
        return None
