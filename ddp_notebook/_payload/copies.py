"""Loads copies of objects that must not clean up after their originals."""

import contextlib
import pickle
import types
from collections.abc import Iterator

from ddp_notebook._internals import interpreter


@contextlib.contextmanager
def without_finalizers(unpickler: pickle.Unpickler) -> Iterator[None]:
    """A copy's `__del__` would remove the original's folder, or end its run. It never runs, even if loading fails."""
    try:
        yield
    finally:
        loaded = unpickler.memo.copy().values()
        kinds = {id(kind): kind for kind in map(type, loaded)}
        finalized = {key for key, kind in kinds.items() if _has_finalizer(kind)}
        for obj in loaded if finalized else ():
            if id(type(obj)) in finalized:
                interpreter.skip_finalizer(obj)


def _has_finalizer(kind: type) -> bool:
    return any(isinstance(vars(base).get("__del__"), types.FunctionType) for base in kind.__mro__)
