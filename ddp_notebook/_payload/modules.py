"""Sends a module by its name where cloudpickle cannot, because the module's class is a subclass of the usual one.

`torch.backends.cudnn` and `torch._dynamo.config` are such. Cloudpickle sends them with any function that names them.
"""

import importlib
import sys
import types
from typing import Any


def reduce_unusual(obj: object) -> Any:
    """None for all else, and for a module that says itself how it is pickled."""
    kind: Any = type(obj)
    if kind is types.ModuleType or not issubclass(kind, types.ModuleType):
        return None
    if kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return None
    name = object.__getattribute__(obj, "__dict__").get("__name__")  # a lazy module would load at a plain lookup
    is_importable = isinstance(name, str) and name != "__main__" and sys.modules.get(name) is obj
    return (importlib.import_module, (name,)) if is_importable else None
