"""Modules whose functions and classes travel as a cell's do, since a rank could not import them."""

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import ModuleType

import cloudpickle


@contextlib.contextmanager
def modules_that_ranks_lack() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in (*_spawned_main(), *_test_modules()) if module.__name__ not in registered]
    with contextlib.ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _spawned_main() -> list[ModuleType]:
    """A spawned process calls its script `__mp_main__`, which cloudpickle takes for a module that can be imported."""
    main = sys.modules["__main__"]
    return [main] if main.__name__ == "__mp_main__" else []


def _test_modules() -> Iterator[ModuleType]:
    """With `--import-mode=importlib`, pytest imports them under names that lead to no file."""
    for name, module in list(sys.modules.items()) if "_pytest" in sys.modules else ():
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        stem = name.rpartition(".")[2]
        is_a_test = stem == "conftest" or stem.startswith("test") or stem.endswith("_test")
        if is_a_test and isinstance(file, str) and module.__name__ == name and not _leads_to(name, file):
            yield module


def _leads_to(name: str, file: str) -> bool:
    folders, spec = sys.path, None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return False
        folders = list(spec.submodule_search_locations or ())
    return spec is not None and os.path.realpath(spec.origin or "") == os.path.realpath(file)
