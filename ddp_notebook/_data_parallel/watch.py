"""Takes over `nn.DataParallel` for the length of a trial, and reports what its forward passes find."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ddp_notebook import _pretend_gpus
from ddp_notebook._code import frames
from ddp_notebook._data_parallel import aliases, devices, lines
from ddp_notebook._data_parallel.call import Explained, ParallelCall
from ddp_notebook._data_parallel.host import Host
from ddp_notebook._findings import Finding, exception_name
from ddp_notebook._internals import patching

UNUSED = "Nothing was run through nn.DataParallel, so this was a run on one device."


@contextlib.contextmanager
def watching(count: int, host: Host) -> Iterator["DataParallelWatch"]:
    """Watch every DataParallel that runs inside. A failure that the findings explain ends the block quietly."""
    watch = DataParallelWatch(count, host)
    try:
        with watch.installed():
            yield watch
        if not watch.used:
            host.note(UNUSED)
    except Explained:
        pass
    except Exception as error:  # the user's code ran
        if not watch.patched_outputs:
            raise
        host.found(_after_mending(error))


class DataParallelWatch:
    def __init__(self, count: int, host: Host) -> None:
        self.count, self.host = count, host
        self.used = False
        self.patched_outputs = False  # the caller got stand-ins, so its later errors may be our doing
        self._stale: dict[str, str] = {}
        self._methods: dict[int, str] = {}
        self._reported: set[object] = set()
        self._call: ParallelCall | None = None
        self._is_building = False
        self._chose_the_cpu = _pretend_gpus.current is not None and not _pretend_gpus.current.is_strict

    def wrap(self, module: nn.Module, method: str = "") -> nn.Module:
        """DataParallel over `module`, whose replicas run `method` in place of `forward`."""
        self._methods[id(module)] = method
        return nn.DataParallel(module)

    def move_to_first_gpu(self, module: nn.Module, gpu: int = 0) -> None:
        if any(devices.place(tensor) != gpu for tensor in itertools.chain(module.parameters(), module.buffers())):
            nn.Module.to(module, f"cuda:{gpu}")

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def init(original: Any, parallel: Any, module: Any, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
            self._is_building = True
            try:
                original(parallel, module, range(self.count) if device_ids is None else device_ids, *args, **kwargs)
            finally:
                self._is_building = False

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

        def noting_aliases(move: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self._call is None:
                self._stale |= aliases.find(module.module if isinstance(module, nn.DataParallel) else module)
            return move(module, *args, **kwargs)

        def step(name: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
            return lambda parallel, *args: (getattr(self._call, name) if self._call else otherwise)(parallel, *args)

        with (
            patching.replace_in(
                (nn.DataParallel,),
                forward=lambda parallel, /, *args, **kwargs: self._forward(parallel, args, kwargs),
                scatter=step("scatter", nn.DataParallel.scatter),
                parallel_apply=step("apply", devices.apply),
                gather=step("gather", nn.DataParallel.gather),
            ),
            patching.wrap((nn.DataParallel, "__init__"), init),
            patching.wrap((nn.Module, "to"), noting_aliases),
            patching.wrap((nn.Module, "cuda"), noting_aliases),
            patching.replace((nn.parallel, "data_parallel"), data_parallel),
            devices.shown_only_to_data_parallel(self.count, lambda: self._is_building or self._call is not None)
            if self._chose_the_cpu
            else contextlib.nullcontext(),
        ):
            yield

    def _forward(self, parallel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._call is not None:  # one DataParallel inside another
            return parallel.module(*args, **kwargs)
        if not parallel.device_ids:  # it was built in a notebook that has no GPU
            parallel.device_ids, parallel.output_device, parallel.dim = list(range(self.count)), 0, 0
            parallel.src_device_obj = torch.device("cuda", 0)
        if _pretend_gpus.current:  # the user's code may have had no GPU to move it to
            self.move_to_first_gpu(parallel.module, parallel.device_ids[0])
        self.used |= len(parallel.device_ids) > 1
        method = self._methods.get(id(parallel.module), "")
        call = self._call = ParallelCall(self.count, self.host, parallel, method, self._stale)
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
