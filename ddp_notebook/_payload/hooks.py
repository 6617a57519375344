"""Tells the objects whose pickling runs code that could do anything."""

import copyreg
import sys
import types

_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")
_HARMLESS = frozenset({"torch", "numpy", "cloudpickle", "ddp_notebook", *sys.stdlib_module_names})
_READERS = _HARMLESS | {"pandas", "pyarrow"}


def has_own(kind: type) -> bool:
    """Whether the class has a hook that neither Python, torch nor NumPy wrote."""
    found = [vars(base)[name] for base in kind.__mro__ for name in _HOOKS if name in vars(base)]
    return any(map(_is_foreign, (*found, copyreg.dispatch_table.get(kind))))


def are_only_readers(kind: type) -> bool:
    """Whether its hooks are known to do no more than hand over its state. Another library's may copy all of it."""
    authors = [base for base in kind.__mro__ if not vars(base).keys().isdisjoint(_HOOKS)]
    return all(str(base.__module__).partition(".")[0] in _READERS for base in authors) and not _is_foreign(
        copyreg.dispatch_table.get(kind)
    )


def _is_foreign(hook: object) -> bool:
    if hook is None or isinstance(hook, (types.MethodDescriptorType, types.BuiltinFunctionType)):
        return False
    module = hook.__globals__.get("__name__") if isinstance(hook, types.FunctionType) else type(hook).__module__
    return str(module).partition(".")[0] not in _HARMLESS
