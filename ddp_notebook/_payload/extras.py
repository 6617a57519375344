"""What a trial can send, and cloudpickle 3.1 cannot."""

import functools
import importlib
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

from ddp_notebook._code import sources

_CACHED = type(functools.cache(len))


def reduce(obj: Any) -> Any:
    """None for what is left to cloudpickle."""
    kind = type(obj)
    if kind is _CACHED:
        return _reduce_cached(obj)
    if issubclass(kind, type):
        return _reduce_renamed(obj)
    return _reduce_module(obj) if kind is not types.ModuleType and issubclass(kind, types.ModuleType) else None


def _reduce_renamed(kind: type) -> Any:
    """A library may give a class a new `__name__` alone, as torch does `SDPBackend`. Pickle looks up the old one."""
    name, qualified = (type.__getattribute__(kind, each) for each in ("__name__", "__qualname__"))
    home = type.__getattribute__(kind, "__dict__").get("__module__")
    if name == qualified.rpartition(".")[2] or not isinstance(home, str) or home in sources.MAIN_MODULES:
        return None
    return (pkgutil.resolve_name, (f"{home}:{name}",)) if _namespace(sys.modules.get(home)).get(name) is kind else None


def _reduce_module(module: Any) -> Any:
    """Cloudpickle sends `torch.backends.cudnn` with any function that names it, and then refuses its class."""
    kind: Any = type(module)
    if kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return None
    name = _namespace(module).get("__name__")
    if not isinstance(name, str) or name == "__main__":
        return None
    if sys.modules.get(name) is module:
        return importlib.import_module, (name,)
    parent, _, last = name.rpartition(".")  # `torch.ops.aten` is only an attribute
    is_held = _namespace(sys.modules.get(parent)).get(last) is module
    return (getattr, (sys.modules[parent], last)) if is_held else None


def _namespace(module: object) -> dict[str, Any]:
    """A lazy module would load at a plain lookup."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def _reduce_cached(function: Any) -> Any:
    """A cached function goes by name, which leads nowhere if it is from a cell. It arrives with an empty cache."""
    state = dict(vars(function))
    is_importable = state.get("__module__") not in sources.MAIN_MODULES
    if is_importable and "<" not in state.get("__qualname__", "<"):
        return None
    return _cached, (state["__wrapped__"], state.pop("cache_parameters")()), state


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
