"""Ranks join through the trial's own store, so that no port can clash. This judges the way that they asked for."""

import os
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qs, urlsplit

import torch.distributed as dist

from ddp_notebook._code import frames
from ddp_notebook._internals import patching

_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")


class Rendezvous:
    def __init__(self, callers_variables: Mapping[str, str]) -> None:
        self.is_spawned = False  # by the script, so no launcher would have set any variable
        self._known = {name for name in _VARIABLES if name in callers_variables}
        self._calls = 0

    def hear_of_variables(self) -> None:
        """The trial has set them all. One that the code looks at, it might have set if it were missing."""

        def use(original: Callable[..., Any], environment: object, name: str, *value: str) -> Any:
            if name in _VARIABLES and not frames.is_plumbing(_asker()):
                self._known.add(name)
            return original(environment, name, *value)

        for method in ("__getitem__", "__setitem__"):
            patching.wrap((type(os.environ), method), use)

    def judge(self, asked: Mapping[str, Any], store: dist.Store, rank: int) -> None:
        """Raises where the real `init_process_group` would raise, or wait in vain."""
        self._calls += 1
        for part in str(asked.get("backend") or "gloo").lower().split(","):
            backend = part.rpartition(":")[2]
            # Asking for one registers it, if it is a plug-in.
            if backend not in dist.Backend.backend_list and not dist.is_backend_available(backend):
                raise ValueError(f'torch has no backend "{backend}". Use "nccl" for GPUs, or "gloo" for the CPU.')
        has_store, url = asked.get("store") is not None, urlsplit(asked.get("init_method") or "env://")
        given = {name for name in ("rank", "world_size") if asked.get(name, -1) != -1} | parse_qs(url.query).keys()
        missing = [name for name in ("rank", "world_size") if name not in given]
        if url.scheme == "env" and not has_store:
            needed = {"MASTER_ADDR", "MASTER_PORT", *map(str.upper, missing)}
            # Only rank 0 has run what comes before the launch.
            if self.is_spawned and not rank and (unset := sorted(needed - self._known)):
                raise ValueError(
                    f"init_process_group reads {' and '.join(unset)}, which nothing sets for ranks that the script "
                    "starts itself. Set it in os.environ first, or pass init_method, rank and world_size."
                )
        elif missing and (has_store or url.scheme in ("tcp", "file")):
            raise ValueError(f"With a store or an init_method, init_process_group needs {' and '.join(missing)} too.")
        port = os.environ.get("MASTER_PORT") if url.scheme == "env" else url.netloc.rpartition(":")[2]
        mine = "a store" if has_store else f"the file {url.path}" if url.scheme == "file" else f"port {port}"
        first, _, theirs = store.compare_set(f"rendezvous {self._calls}", "", f"{rank} {mine}").decode().partition(" ")
        if theirs != mine:
            raise ValueError(
                f"Rank {rank} would wait for its peers at {mine}, and rank {first} at {theirs}, so they could never "
                "meet. Choose the address once, before the ranks start, and give it to all of them."
            )


def _asker() -> str:
    inside = (os.__name__, "collections.abc", __name__, patching.__name__)
    return next(f for f in frames.current_stack() if f.f_globals.get("__name__") not in inside).f_code.co_filename
