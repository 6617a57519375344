"""Runs one replica's forward pass under watch."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import nn

from ddp_notebook._code.frames import locate, runs_users_code
from ddp_notebook._data_parallel import blame, logs
from ddp_notebook._data_parallel.lines import here, inside_replica, is_torchs, present, quoted, raised_at
from ddp_notebook._data_parallel.strays import Stray, StrayListener, Strays
from ddp_notebook._data_parallel.writes import ReplicaWrites
from ddp_notebook._findings import Finding, Location
from ddp_notebook._internals import torch_data_parallel as private

_MOST_RETRIES = 8


@dataclass
class ForwardPass:
    """What the replicas of one forward pass share."""

    method: str  # empty to call the module itself
    blame: blame.Blame
    writes: ReplicaWrites
    stale: dict[str, str]
    findings: list[Finding] = field(default_factory=list)
    mended: set[tuple[Location, ...]] = field(default_factory=set)  # calls of `parameters()` that now get the copies


class WatchedReplica:
    def __init__(self, shared: ForwardPass, module: nn.Module, index: int, gpu: int) -> None:
        self.shared, self.module, self.index, self.gpu = shared, module, index, gpu
        self.error: Exception | None = None
        self.strays = Strays(gpu, StrayListener(self._clash, self._needs_cpu, self._moved, shared.writes.in_place))
        self._empty_calls: dict[tuple[Location, ...], bool] = {}  # with whether the user made the call
        self._blamed: set[Stray] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Never raises, so that every replica gets its turn; see `error`."""
        logs.running.replica = self
        try:
            output = self._attempt(args, kwargs)
            for _ in range(_MOST_RETRIES):
                if self.error is None or not self._empty_calls:
                    break
                output = self._retry_with_parameters(args, kwargs)
        finally:
            logs.running.replica = None
        for lines, by_user in self._empty_calls.items():
            if by_user and "next(" not in lines[0].source:  # `next` that did not raise had a fallback
                self._report(_no_parameters(lines, None))
        return output

    def parameters(self, module: nn.Module, recurse: bool) -> Iterator[tuple[str, torch.Tensor]] | None:
        """Notes a call of `parameters()` on a replica. Once it has been blamed, gives the copies to go on with."""
        caller: FrameType | None = next((f for f in inside_replica() if not is_torchs(f)), None)
        if caller is None:
            return None
        lines = present(locate(caller), here())
        if lines in self.shared.mended:
            return private.replica_parameters(module, recurse)
        if next(private.replica_parameters(module, recurse), None) and not _has_parameters(module):
            self._empty_calls.pop(lines, None)
            self._empty_calls[lines] = runs_users_code(caller)
        return None

    def _attempt(self, args: Any, kwargs: Any) -> Any:
        self.error = None
        self._empty_calls.clear()
        method = self.shared.method
        call = functools.partial(getattr(type(self.module), method), self.module) if method else self.module
        try:
            with self.strays:
                return call(*args, **kwargs)
        except Exception as error:
            self.error = error
            return None

    def _retry_with_parameters(self, args: Any, kwargs: Any) -> Any:
        """The last empty `parameters()` is the cause of the error if the error goes once it has the copies."""
        error, suspect = self.error, next(reversed(self._empty_calls))
        assert error is not None
        self.shared.mended.add(suspect)
        output = self._attempt(args, kwargs)
        if self.error is None or (str(self.error), raised_at(self.error)) != (
            str(error),
            raised_at(error),
        ):
            self._report(_no_parameters(suspect, error))
        return output

    def _clash(self, origin: Stray, met: torch.Tensor) -> None:
        if origin not in self._blamed:
            self._blamed.add(origin)
            self._report(self.shared.blame.clash(origin, met, self.shared.stale))

    def _needs_cpu(self, operation: str) -> None:
        self._report(blame.needs_cpu(operation))

    def _moved(self, parameter: torch.Tensor) -> None:
        if reference := self.shared.blame.reference(parameter):
            self._report(blame.moved_in_forward(reference))

    def _report(self, finding: Finding) -> None:
        self.shared.findings.append(replace(finding, ranks=(self.index,)))


def _has_parameters(replica: nn.Module) -> bool:
    """Without gradients, the first replica is handed the parameters themselves."""
    return any(isinstance(copy, nn.Parameter) for _, copy in private.replica_parameters(replica, True))


def _no_parameters(lines: tuple[Location, ...], error: Exception | None) -> Finding:
    if error is None:
        effect = "so this silently covers no parameter"
        fix = "Compute it outside forward, from the original module, or name the weights, as in self.layer.weight."
    else:
        effect = f"so this fails with {type(error).__name__}"
        fix = "Take the device or dtype from an input (x.device), or from a named weight (self.layer.weight.device)."
    return Finding(
        "replica-parameters",
        "warning" if error is None else "error",
        f"parameters() is empty on a replica, {effect}.\n"
        "A replica's weights are plain tensors, which parameters() and named_parameters() "
        f"skip.{quoted(*lines)}",
        fix,
        locations=lines,
    )
