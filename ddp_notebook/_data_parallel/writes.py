"""Writes that a replica makes to itself, which are thrown away with it, and to state that all replicas share."""

from collections import deque
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._data_parallel import holders, lines
from ddp_notebook._findings import Finding, Location
from ddp_notebook._internals import torch_cuda
from ddp_notebook._internals import torch_data_parallel as private

_RETURN_IT = "Return the value from forward, and store it after DataParallel has gathered it."
_ABSENT = object()


class ReplicaWrites:
    """All of these are warnings: a cache or a scratch value may be lost without harm."""

    def __init__(self, model: nn.Module, replicas: Sequence[nn.Module]) -> None:
        self.model = model
        self.replicas = replicas
        self.rewritten: set[str] = set()  # every attribute that forward set, torch's own hooks included
        self._paths = {key: path for root in (model, *replicas) for key, path in holders.module_paths(root).items()}
        self._found: dict[str, Finding] = {}
        self._in_place: dict[int, Location | None] = {}
        self._buffers = {id(torch_cuda.memory_of(buffer)) for buffer in replicas[0].buffers()}
        self._containers = [
            (path, value, _state(value))
            for path, value in holders.attributes(model)
            if isinstance(value, (list, dict, set, deque)) and not path.endswith(("_hooks", "_kwargs", "_called"))
        ]

    def assigning(self, module: nn.Module, name: str, value: Any, caller: FrameType) -> None:
        if id(module) not in self._paths:
            return
        path = f"{self._paths[id(module)]}.{name}"
        self.rewritten.add(path)
        a_librarys_own = lines.is_torchs(caller) or (name.startswith("_") and not frames.runs_users_code(caller))
        if a_librarys_own or _same(getattr(module, name, _ABSENT), value):
            return
        if not private.is_replica(module):
            self._shared(path, "is set on the original module by every replica", frames.locate(caller))
            return
        is_buffer = any(name == buffer for buffer, _ in module.named_buffers(recurse=False))
        self._warn(
            "lost-write",
            path,
            "is set during forward, on a replica that is then thrown away.\nThe original module never gets the value.",
            f"Update the buffer in place, as in self.{name}.copy_(...): the first replica's update is kept."
            if is_buffer
            else _RETURN_IT,
            frames.locate(caller),
        )

    def in_place(self, tensor: torch.Tensor) -> None:
        memory = id(torch_cuda.memory_of(tensor))
        if memory in self._buffers and frames.runs_users_code(next(frames.callers())):
            self._in_place.setdefault(memory, lines.here())

    def findings(self, function: Any) -> Iterator[Finding]:
        for path, value, before in self._containers:
            if _state(value) != before:
                at = lines.naming(function, path.rpartition(".")[2])
                self._shared(path, f"is one {type(value).__name__} that every replica changes", at)
        if self._in_place:
            last = dict(holders.registered(self.replicas[-1]))
            for path, buffer in holders.registered(self.replicas[0]):
                memory = id(torch_cuda.memory_of(buffer))
                if memory in self._in_place and path in last and not torch.equal(buffer.cpu(), last[path].cpu()):
                    self._warn(
                        "lost-write",
                        path,
                        "is updated in place during forward, and only the first replica's update is kept.\n"
                        "What the other replicas learned from their rows is thrown away.",
                        "If it must see the whole batch, return the statistic and update the buffer outside forward.",
                        self._in_place[memory],
                    )
        yield from self._found.values()

    def _shared(self, path: str, problem: str, at: Location | None) -> None:
        why = "Replicas run in threads, so their writes come in any order, each from its own rows and GPU."
        self._warn("shared-write", path, f"{problem}.\n{why}", _RETURN_IT, at)

    def _warn(self, kind: str, path: str, problem: str, fix: str, at: Location | None) -> None:
        message = f"{path} {problem}{lines.quoted(at)}"
        self._found.setdefault(path, Finding(kind, "warning", message, fix, (path,), locations=lines.present(at)))


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(new, (str, int, float)) and old == new)


def _state(container: Any) -> tuple[int, ...]:
    """Cheap for a long container, where only a change of length is noticed."""
    items = container.values() if isinstance(container, dict) else container
    return (len(container), *(map(id, items) if len(container) < 1000 else ()))
