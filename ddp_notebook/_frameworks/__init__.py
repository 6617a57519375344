"""Training frameworks. No other package asks which one it has. Importing this one imports no framework, nor torch."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from ddp_notebook._frameworks.accelerate import Accelerate
from ddp_notebook._frameworks.base import Framework, loaded
from ddp_notebook._frameworks.fabric import Fabric
from ddp_notebook._frameworks.hugging_face import HuggingFace
from ddp_notebook._frameworks.lightning import Lightning

T = TypeVar("T")

FRAMEWORKS: tuple[Framework, ...] = (Lightning(), Fabric(), HuggingFace(), Accelerate())
PACKAGES = {module: name for framework in FRAMEWORKS for module, name in framework.packages.items()}


def ask(question: Callable[[Framework], T | None]) -> T | None:
    """The first answer that is not empty."""
    return next(filter(None, map(question, FRAMEWORKS)), None)


def of_trainer(kind: type) -> Framework | None:
    return next((framework for framework in FRAMEWORKS if issubclass(kind, loaded(framework.trainers))), None)


def trainers() -> tuple[type, ...]:
    return loaded(name for framework in FRAMEWORKS for name in framework.trainers)


def launchers() -> tuple[type, ...]:
    return loaded(name for framework in FRAMEWORKS for name in framework.launchers)


def process_bound_types(*among: Framework) -> tuple[type, ...]:
    """Types whose instances remember that they were built in a process with no peers."""
    return loaded(name for each in among or FRAMEWORKS for name in (*each.trainers, *each.launchers, *each.settings))


def announce_rank() -> None:
    """A preloaded module was imported before the rank was known."""
    for framework in FRAMEWORKS:
        for module, variable in framework.rank_readers.items():
            if guard := getattr(sys.modules.get(module), "rank_zero_only", None):
                guard.rank = int(os.environ.get(variable, 0))


@contextlib.contextmanager
def without_runs() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for framework in FRAMEWORKS:
            stack.enter_context(framework.without_runs())
        yield
