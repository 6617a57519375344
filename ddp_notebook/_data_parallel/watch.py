"""Takes over `nn.DataParallel` for the length of a trial, and reports what its forward passes find."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._data_parallel import aliases, lines
from ddp_notebook._data_parallel.call import Call, Explained
from ddp_notebook._data_parallel.devices import Devices, Rehearsal
from ddp_notebook._data_parallel.host import Host
from ddp_notebook._findings import Finding, exception_name
from ddp_notebook._internals import torch_data_parallel as private
from ddp_notebook._pretend_gpus import cuda

UNUSED = "Nothing was run through nn.DataParallel, so this was a run on one device."


@contextlib.contextmanager
def watching(count: int, device: torch.device, host: Host) -> Iterator["Watch"]:
    """Watch every DataParallel that runs inside. A failure that the findings explain ends the block quietly."""
    real = device.type == "cuda" and torch.cuda.device_count() >= count
    if not real and (name := private.missing()):
        raise RuntimeError(f"This torch has no {name}, so DataParallel cannot be rehearsed. Use {count} GPUs.")
    watch = Watch(Devices(count) if real else Rehearsal(count, device), host)
    try:
        with watch.devices.in_use(), watch.installed():
            yield watch
        if not watch.used:
            host.note(UNUSED)
    except Exception as error:
        if not real and cuda.needs_real_cuda(error):
            host.found(_needs_cuda(error))
        elif not isinstance(error, Explained):
            if not watch.patched_outputs:
                raise
            host.found(_after_mending(error))


class Watch:
    def __init__(self, devices: Devices, host: Host) -> None:
        self.devices, self.gpus, self.host = devices, devices.gpus, host
        self.used = False
        self.patched_outputs = False  # the caller got stand-ins, so its later errors may be our doing
        self._stale: dict[str, str] = {}
        self._methods: dict[int, str] = {}
        self._reported: set[object] = set()
        self._call: Call | None = None

    def wrap(self, module: nn.Module, method: str = "") -> nn.Module:
        """DataParallel over `module`, whose replicas run `method` in place of `forward`."""
        self._methods[id(module)] = method
        return nn.DataParallel(module)

    def move_to_first_gpu(self, module: nn.Module, gpu: int = 0) -> None:
        if any(self.gpus.place(tensor) != gpu for tensor in itertools.chain(module.parameters(), module.buffers())):
            nn.Module.to(module, f"cuda:{gpu}")

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def init(
            parallel: Any, module: nn.Module, device_ids: Any = None, output_device: Any = None, dim: int = 0
        ) -> None:
            self.devices.build(parallel, module, device_ids, output_device, dim)

        def data_parallel(
            module: nn.Module,
            inputs: Any,
            device_ids: Any = None,
            output_device: Any = None,
            dim: int = 0,
            module_kwargs: Any = None,
        ) -> Any:
            args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
            return nn.DataParallel(module, device_ids, output_device, dim)(*args, **module_kwargs or {})

        def noting_aliases(move: Callable[..., Any]) -> Callable[..., Any]:
            def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
                if self._call is None:
                    self._stale |= aliases.find(module.module if isinstance(module, nn.DataParallel) else module)
                return move(module, *args, **kwargs)

            return call

        def step(name: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
            return lambda parallel, *args: (getattr(self._call, name) if self._call else otherwise)(parallel, *args)

        with (
            mock.patch.multiple(
                nn.DataParallel,
                __init__=init,
                forward=lambda parallel, /, *args, **kwargs: self._forward(parallel, args, kwargs),
                scatter=step("scatter", nn.DataParallel.scatter),
                parallel_apply=step("apply", self.devices.apply),
                gather=step("gather", nn.DataParallel.gather),
            ),
            mock.patch.multiple(nn.Module, to=noting_aliases(nn.Module.to), cuda=noting_aliases(nn.Module.cuda)),
            mock.patch.object(nn.parallel, "data_parallel", data_parallel),
        ):
            yield

    def _forward(self, parallel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._call is not None:  # one DataParallel inside another
            return parallel.module(*args, **kwargs)
        self.devices.prepare(parallel)
        if isinstance(self.devices, Rehearsal):  # here the user's code may have had no GPU to move it to
            self.move_to_first_gpu(parallel.module, parallel.device_ids[0])
        self.used |= len(parallel.device_ids) > 1
        method = self._methods.get(id(parallel.module), "")
        call = self._call = Call(self.devices, self.host, parallel, method, self._stale)
        try:
            return call.run(args, kwargs, None if id(parallel.module) in self._methods else frames.user_line())
        finally:
            self._call = None
            self.patched_outputs |= any(f.kind == "gather" and f.severity == "error" for f in call.findings)
            self._report(call.findings)

    def _report(self, findings: Sequence[Finding]) -> None:
        """One finding for each thing to change, however many replicas and steps meet it."""
        merged: dict[tuple[str, Any], Finding] = {}
        for finding in sorted(findings, key=lambda finding: finding.severity != "error"):
            key = (finding.kind, finding.paths or finding.locations[:1] or finding.message)
            first = merged.setdefault(key, finding)
            merged[key] = replace(first, ranks=tuple(sorted({*first.ranks, *finding.ranks})))
        for key, finding in merged.items():
            if key not in self._reported:
                self._reported.add(key)
                self.host.found(finding)


def _after_mending(error: Exception) -> Finding:
    at = lines.raised_at(error)
    return Finding(
        "exception",
        "warning",
        f"The run went on with stand-ins for what gather rejects, and then raised {type(error).__name__}: {error}"
        f"{lines.quoted(at)}",
        "Mend the outputs first. If this error stays, it is one of its own.",
        locations=lines.present(at),
        traceback=lines.format_error(error),
        raised=exception_name(error),
    )


def _needs_cuda(error: Exception) -> Finding:
    at = lines.raised_at(error)
    return Finding(
        "undecided",
        "warning",
        f"The rehearsal stopped at a call that needs real GPUs: {error}{lines.quoted(at)}",
        "Run it on two GPUs, or make tensors with torch's functions and device=x.device.",
        locations=lines.present(at),
    )
