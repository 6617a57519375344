"""Reads and writes torch's process-wide switches, each by a name and as JSON."""

import contextlib
import functools
import importlib
import json
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ddp_notebook._internals import names

_FLAGS = (
    *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32", "fp32_precision")),
    *(f"cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
    *("cuda.matmul.fp32_precision", "mkldnn.enabled", "mkldnn.deterministic"),
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_CONFIGS = ("torch._dynamo.config", "torch._inductor.config")
_PLAIN = (bool, int, float, str, type(None))
# A switch that this version lacks, or that it will not read once the old and new TF32 switches were mixed.
_UNREADABLE = (AttributeError, RuntimeError)


def read() -> dict[str, str]:
    found = {}
    for name, get, _ in _switches():
        with contextlib.suppress(*_UNREADABLE):
            found[name] = json.dumps(get())
    for module in _CONFIGS:
        for name, entry in getattr(sys.modules.get(module), "_config", {}).items():
            chosen: Any = getattr(entry, "user_override", ...)
            chosen = chosen.get(...) if type(chosen).__name__ == "ContextVar" else chosen  # in newer versions
            if type(chosen) in _PLAIN and chosen != entry.default:
                found[f"{module}:{name}"] = json.dumps(chosen)
    return found


def write(settings: Mapping[str, str]) -> None:
    """Only what differs is set, since torch remembers which of its TF32 switches were used."""
    for name, get, put in _switches():
        with contextlib.suppress(*_UNREADABLE):
            if name in settings and settings[name] != json.dumps(get()):
                put(json.loads(settings[name]))
    for key, value in settings.items():
        module, _, name = key.partition(":")
        if module in _CONFIGS:
            setattr(importlib.import_module(module), name, json.loads(value))


def _switches() -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], object]]]:
    import torch

    backends, sharing = torch.backends, torch.multiprocessing
    yield "matmul precision", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield "determinism", torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    yield "sharing", sharing.get_sharing_strategy, sharing.set_sharing_strategy
    yield "printing", lambda: vars(names.PRINT_OPTIONS.value), vars(names.PRINT_OPTIONS.value).update
    yield (
        "anomalies",
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda both: torch.set_anomaly_enabled(*both),
    )
    for flag in _FLAGS:
        owner, _, name = flag.rpartition(".")
        holder = operator.attrgetter(owner)(backends)
        yield flag, functools.partial(getattr, holder, name), functools.partial(setattr, holder, name)
    for kernel in _ATTENTION_KERNELS:
        yield kernel, getattr(backends.cuda, f"{kernel}_sdp_enabled"), getattr(backends.cuda, f"enable_{kernel}_sdp")
