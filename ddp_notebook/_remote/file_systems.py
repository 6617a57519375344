"""Hands out a stand-in for every fsspec file system that may be remote, whatever its class."""

from collections.abc import Callable
from typing import Any

from ddp_notebook._internals import names, patching
from ddp_notebook._remote.diversion import Diversion

# These keep their data on this machine, or in another file system, or write through botocore or the Hub's client.
_GUARDED_ELSEWHERE = (
    *(f"fsspec.implementations.{name}" for name in ("asyn_wrapper", "cached", "dirfs", "memory", "reference")),
    *("fsspec.generic", "s3fs.core", "huggingface_hub.hf_file_system"),
)


def install(diversion: Diversion) -> None:
    def make(original: Callable[..., Any], kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = original(kind, *args, **kwargs)
        if not _may_be_remote(made):
            return made
        from ddp_notebook._remote import file_stand_ins

        stand_in = file_stand_ins.of(made, diversion)
        if kind._cache.get(made._fs_token) is made:
            kind._cache[made._fs_token] = stand_in
        return stand_in

    patching.wrap(names.MAKE_FILE_SYSTEM, make)


def _may_be_remote(made: Any) -> bool:
    if type(made).__module__ in _GUARDED_ELSEWHERE or made.protocol == "local":  # the latter is pyarrow's
        return False
    return not {"fsspec.implementations.local", "fsspec.archive"} & {base.__module__ for base in type(made).__mro__}
