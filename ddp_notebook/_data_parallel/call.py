"""One forward pass through a DataParallel, with the checks around its scatter, apply and gather."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ddp_notebook._data_parallel import aliases, arguments, blame, devices, holders, logs
from ddp_notebook._data_parallel.blame import Blame
from ddp_notebook._data_parallel.host import Host
from ddp_notebook._data_parallel.lines import defined_at, format_error, present, quoted, raised_at
from ddp_notebook._data_parallel.outputs import Outputs
from ddp_notebook._data_parallel.replica import ForwardPass, WatchedReplica
from ddp_notebook._data_parallel.writes import ReplicaWrites
from ddp_notebook._findings import Finding, Location, exception_name, name_ranks
from ddp_notebook._internals import patching
from ddp_notebook._internals import torch_data_parallel as private
from ddp_notebook._training import batches

_forward, _scatter, _gather = nn.DataParallel.forward, nn.DataParallel.scatter, nn.DataParallel.gather


class Explained(Exception):
    """Ends the target after a failure that a finding has explained."""


class ParallelCall:
    def __init__(self, count: int, host: Host, parallel: Any, method: str, stale: dict[str, str]) -> None:
        self.count, self.host = count, host
        self.parallel, self.method, self.stale = parallel, method, stale
        self.model: nn.Module = parallel.module
        self.function = getattr(type(self.model), method).__get__(self.model) if method else self.model.forward
        self.findings: list[Finding] = []
        self.replicas: list[WatchedReplica] = []
        self.shares: list[int] = []

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], called_at: Location | None) -> Any:
        self.args, self.kwargs, self.called_at = args, kwargs, called_at
        self.arguments = arguments.by_name(self.function, args, kwargs)
        compiled = next(filter(private.is_compiled, self.model.modules()), None)
        if len(self.parallel.device_ids) > 1 and compiled is not None:
            self.findings.append(blame.compiled(holders.module_paths(self.model)[id(compiled)]))
            raise Explained
        return _forward(self.parallel, *args, **kwargs)

    def scatter(self, parallel: Any, args: Any, kwargs: Any, gpus: Sequence[int]) -> Any:
        named = arguments.by_name(self.function, args, kwargs or {})
        at = self.called_at or defined_at(self.function)
        self.findings += arguments.faults(named, parallel.dim, len(gpus), at)
        try:
            return _scatter(parallel, args, kwargs, gpus)
        except Exception as error:  # scatter rebuilds the user's containers
            if any(finding.severity == "error" for finding in self.findings):
                raise Explained from error
            raise

    def apply(self, parallel: Any, modules: Sequence[nn.Module], inputs: Any, kwargs: Any) -> list[Any]:
        self.shares = [batches.count_rows(share, parallel.dim) for share in zip(inputs, kwargs, strict=False)]
        if len(modules) == 1:
            self.host.note("A batch was too small to split, so only one replica ran it.")
        writes = ReplicaWrites(self.model, modules)
        shared = ForwardPass(self.method, Blame(self.model, self.arguments), writes, self.stale, self.findings)
        self.replicas = [WatchedReplica(shared, module, n, parallel.device_ids[n]) for n, module in enumerate(modules)]
        if self.method:
            for replica in self.replicas:
                private.tell_replica_its_device(replica.module, torch.device("cuda", replica.gpu))
        with logs.by_replica(lambda n, text: self.host.write(min(n, self.count - 1), text)), _module_calls_noted():
            outputs = devices.apply(parallel, self.replicas, inputs, kwargs)
        self.findings += writes.findings(self.function)
        failed = [replica for replica in self.replicas if replica.error is not None]
        if failed:
            self._explain(failed)
        self.findings += [aliases.left_behind(*pair) for pair in self.stale.items() if pair[0] not in writes.rewritten]
        return outputs

    def gather(self, parallel: Any, outputs: Sequence[Any], device: Any) -> Any:
        join = functools.partial(_gather, parallel, output_device=device)
        checked = Outputs(join, self.function, self.shares, parallel.dim, self._made_at)
        joined = checked.join(outputs)
        self.findings += checked.findings
        return joined

    def _made_at(self, tensor: torch.Tensor) -> Location | None:
        return next((origin.location for replica in self.replicas for origin in replica.strays.known(tensor)), None)

    def _explain(self, failed: Sequence[WatchedReplica]) -> None:
        """Blame the split only for an error that the whole batch does not raise."""
        error = failed[0].error
        assert error is not None
        if not self._whole_batch_works():
            raise error
        ranks, at = tuple(replica.index for replica in failed), raised_at(error)
        failure = f"{type(error).__name__}: {error}".strip()
        suspects = [finding for finding in self.findings if finding.kind == "not-split"]
        for suspect in suspects:
            message = f"{suspect.message}\nA replica then failed with {failure}{quoted(at)}"
            lines = present(at, *suspect.locations)
            self.findings.append(
                replace(
                    suspect,
                    severity="error",
                    message=message,
                    ranks=ranks,
                    locations=lines,
                    traceback=format_error(error),
                    raised=exception_name(error),
                )
            )
        if not suspects:
            self.findings.append(
                Finding(
                    "exception",
                    "error",
                    f"{name_ranks(ranks).replace('rank', 'Replica')} failed where the whole batch on one device "
                    f"works: {failure}\n"
                    f"The replicas got {', '.join(map(str, self.shares))} of its rows.{quoted(at)}",
                    "Read sizes from the inputs, not from a stored batch size, and keep the batch in dimension "
                    f"{self.parallel.dim}.",
                    ranks=ranks,
                    locations=present(at),
                    traceback=format_error(error),
                    raised=exception_name(error),
                )
            )
        raise Explained from error

    def _whole_batch_works(self) -> bool:
        first = torch.device("cuda", self.parallel.device_ids[0])
        try:
            with contextlib.redirect_stdout(None):
                args, kwargs = batches.to_device((self.args, self.kwargs), first)
                (self.function if self.method else self.model)(*args, **kwargs)
        except Exception:  # then the replica's error is the user's to see as it is
            return False
        return True


def _module_calls_noted() -> contextlib.AbstractContextManager[Any]:
    set_attribute, named_parameters = nn.Module.__setattr__, nn.Module.named_parameters

    def assign(module: nn.Module, name: str, value: Any) -> None:
        if replica := getattr(logs.running, "replica", None):
            caller = sys._getframe(1)
            while caller.f_code.co_name == "__setattr__" and caller.f_back:
                caller = caller.f_back
            replica.shared.writes.assigning(module, name, value, caller)
        set_attribute(module, name, value)

    def parameters(module: nn.Module, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Any:
        replica = getattr(logs.running, "replica", None)
        copies = replica.parameters(module, recurse) if replica and private.is_replica(module) else None
        return named_parameters(module, prefix, recurse, remove_duplicate) if copies is None else copies

    return patching.replace_in((nn.Module,), __setattr__=assign, named_parameters=parameters)
