"""The package versions that a result records, so that a later one can say what changed."""

import functools
import importlib.metadata
import platform
import sys

from ddp_notebook._frameworks import PACKAGES

_ALWAYS = ("torch", "cloudpickle")
_LIBRARIES = {name: name for name in ("datasets", "numpy", "tokenizers", "torchvision")} | {"yaml": "PyYAML"}
_WHEN_IMPORTED = dict(sorted((PACKAGES | _LIBRARIES).items()))


def versions() -> dict[str, str]:
    """Python's version and those of the frameworks in use, by distribution name."""
    names = [*_ALWAYS, *(name for module, name in _WHEN_IMPORTED.items() if module in sys.modules)]
    return {"python": platform.python_version()} | {name: found for name in names if (found := _installed(name))}


@functools.cache
def _installed(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""
