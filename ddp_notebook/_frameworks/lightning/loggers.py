"""Lets Lightning's loggers be pickled without a run, neither the one that they have nor a new one."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ddp_notebook._frameworks.lightning.names import PACKAGES
from ddp_notebook._internals import patching

_LEFT_BEHIND: dict[tuple[str, str], dict[str, Any]] = {
    ("wandb", "WandbLogger"): {"_experiment": None, "_attach_id": None},  # its own `__getstate__` starts a run
    ("mlflow", "MLFlowLogger"): {"_run_id": None, "_initialized": False},
}


def has_a_run(kind: type) -> bool:
    return any(issubclass(kind, logger) for logger, _ in _loaded())


@contextlib.contextmanager
def without_runs() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, blanks in _loaded():
            stack.enter_context(patching.replace((kind, "__getstate__"), _blanking(blanks), create=True))
        yield


def _blanking(blanks: dict[str, Any]) -> Callable[[object], dict[str, Any]]:
    return lambda logger: vars(logger) | blanks


def _loaded() -> Iterator[tuple[type, dict[str, Any]]]:
    for package in PACKAGES:
        for (module, name), blanks in _LEFT_BEHIND.items():
            if kind := getattr(sys.modules.get(f"{package}.loggers.{module}"), name, None):
                yield kind, blanks
