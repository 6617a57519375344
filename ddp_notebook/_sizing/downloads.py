"""Weights on the Hugging Face Hub are not downloaded. Only a file's header is, and zeros stand for the rest.

Such a file must never be in the user's cache, where a real run would train on it. So it is in the estimate's folder,
and each function that leads to the cache leads there for it.
"""

import contextlib
import dataclasses
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddp_notebook._internals import names, patching
from ddp_notebook._sizing import checkpoints
from ddp_notebook._sizing.trace import MemoryTrace

_LEAST_WEIGHTS = 2**20  # bytes; a smaller file may hold statistics or the like, whose values matter


class HubWeights:
    def __init__(self, folder: Path, trace: MemoryTrace) -> None:
        self._folder, self._trace = folder, trace
        self._stand_ins: dict[tuple[str, str], str] = {}  # by repository and file

    def install(self) -> None:
        patching.wrap(names.HUB_DOWNLOAD, self._on_download)
        patching.wrap(names.HUB_SNAPSHOT, self._on_snapshot)
        patching.wrap("huggingface_hub.file_download:try_to_load_from_cache", self._on_lookup)
        patching.wrap("transformers.utils.hub:try_to_load_from_cache", self._on_lookup)  # it may be imported already

    def _on_download(self, original: Callable[..., Any], **asked: Any) -> Any:
        repo, file = asked["repo_id"], asked["filename"]
        if asked["repo_type"] != "model" or not file.endswith(".safetensors") or asked.get("dry_run"):
            return original(**asked)
        with contextlib.suppress(OSError):  # it is not in the cache
            return original(**asked | {"local_files_only": True, "force_download": False})
        if not asked["local_files_only"]:
            with contextlib.suppress(OSError):  # the download will say in its own words why the Hub refuses
                self._make_stand_in(repo, file, asked)
        return self._stand_ins.get((repo, file)) or original(**asked)

    def _make_stand_in(self, repo: str, file: str, asked: dict[str, Any]) -> None:
        hub, endpoint, token = sys.modules["huggingface_hub"], asked["endpoint"], asked["token"]
        url = hub.hf_hub_url(repo, file, revision=asked["revision"], endpoint=endpoint)
        found = hub.get_hf_file_metadata(url, token=token)
        if not found.commit_hash or (found.size or 0) < _LEAST_WEIGHTS:
            return
        header = hub.HfApi(endpoint, token).parse_safetensors_file_metadata(repo, file, revision=asked["revision"])
        path = self._snapshot(repo, found.commit_hash) / file
        if self._folder.resolve() not in path.resolve().parents:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {name: dataclasses.asdict(each) for name, each in header.tensors.items()}
        checkpoints.write_zeros(path, tensors, header.metadata)
        self._stand_ins[repo, file] = str(path)
        self._trace.assume(f"The weights of {repo} were not downloaded, only their shapes.")

    def _on_lookup(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        asked = inspect.signature(original).bind(*args, **kwargs).arguments
        return original(*args, **kwargs) or self._stand_ins.get((asked["repo_id"], asked["filename"]))

    def _on_snapshot(self, original: Callable[..., Any], repo_id: str, **asked: Any) -> Any:
        """Its caller wants one folder, so the files in the cache get links beside the stand-ins."""
        theirs = original(repo_id, **asked)
        if not isinstance(theirs, str) or not (ours := self._snapshot(repo_id, os.path.basename(theirs))).is_dir():
            return theirs
        for file in filter(Path.is_file, Path(theirs).rglob("*")):
            if not (link := ours / file.relative_to(theirs)).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.absolute())
        return str(ours)

    def _snapshot(self, repo: str, commit: str) -> Path:
        """transformers reads the commit from the path."""
        return self._folder / repo / "snapshots" / commit
