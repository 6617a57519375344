"""Calls that put things in a random order. They are heard only for a moment, since compilers know them by identity."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from ddp_notebook._internals import patching

_FUNCTIONS = (
    "torch:randperm",
    *(f"random:{owner}{name}" for owner in ("", "Random.") for name in ("shuffle", "sample")),
)
_OF_NUMPY = ("shuffle", "permutation")


def hearing(on_shuffle: Callable[[], object]) -> contextlib.ExitStack:
    """Until the result is closed."""

    def tell(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        on_shuffle()
        return original(*args, **kwargs)

    patches = contextlib.ExitStack()
    for function in _FUNCTIONS:
        patches.enter_context(patching.wrap(function, tell))
    if numpy := sys.modules.get("numpy.random"):
        for name in _OF_NUMPY:
            patches.enter_context(patching.wrap((numpy, name), tell))
        generator, legacy = (_telling(kind, tell) for kind in (numpy.Generator, numpy.RandomState))
        patches.enter_context(patching.replace((numpy, "RandomState"), legacy))
        patches.enter_context(
            patching.wrap((numpy, "default_rng"), lambda make, *a, **k: generator(make(*a, **k).bit_generator))
        )
    return patches


def _telling(kind: Any, tell: Callable[..., Any]) -> Any:
    """NumPy's own classes cannot be patched, so new generators are of this one, which passes for the original."""

    class Passing(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, kind)

    def method(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: tell(getattr(kind, name), *args, **kwargs)

    return Passing(kind.__name__, (kind,), {name: method(name) for name in _OF_NUMPY} | {"__module__": kind.__module__})
