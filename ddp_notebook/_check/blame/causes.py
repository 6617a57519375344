"""Says what kind of finding a fault is, from the error and the object that raised it."""

import sys
import types
from typing import Any

from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.survey import SendFault
from ddp_notebook._internals import torch_pickling

BY_NAME = frozenset({"local-definition", "cell-definition", "main-guard", "redefined", "misnamed", "not-importable"})
UNDECIDED = frozenset({"hang", "endless", "out-of-time", "not-loaded", "cut-off", "unavailable", "no-answer"})
WARNINGS = frozenset(
    {"changes-itself", "started-threads", "shared-handle", "torch-threads"}
    | {"out-of-time", "not-loaded", "cut-off", "unavailable", "no-answer"}
)


def kind_of(obj: Any, fault: SendFault) -> str:
    if fault.cause == "name":
        return _naming(obj)
    if fault.cause != "raises":
        return fault.cause
    if fault.stage == "load":
        return "load-failure"
    if torch_pickling.is_tensor(obj) and torch_pickling.facts(obj)[3] and not fault.location:
        return "non-leaf-tensor"
    refuses = fault.function and anatomy.is_from(obj, "torch.nn", "Module")
    return "failing-hook" if refuses or fault.location else "unpicklable"


def _naming(obj: Any) -> str:
    name = qualified_name(obj)
    if "<locals>" in name or "<lambda>" in name:
        return "local-definition"
    current = named(obj)
    if current is None:
        return "misnamed" if getattr(obj, "__module__", None) in sys.modules else "not-importable"
    if type(obj) is types.FunctionType:
        same = type(current) is types.FunctionType and _identity(current) == _identity(obj)
        return "redefined" if same else "misnamed"
    return "redefined" if anatomy.is_a(obj, type) and anatomy.is_a(current, type) else "misnamed"


def _identity(function: types.FunctionType) -> tuple[str, Any]:
    return function.__code__.co_name, function.__globals__.get("__name__")


def qualified_name(obj: Any) -> str:
    if definitions.is_definition(obj) or type(obj) is types.BuiltinFunctionType:
        return str(obj.__qualname__)
    return str(anatomy.namespace(obj).get("__qualname__", type(obj).__qualname__))


def named(obj: Any) -> Any:
    """What the object's own module and name lead to now."""
    found: Any = sys.modules.get(getattr(obj, "__module__", ""))
    for name in qualified_name(obj).split("."):
        found = anatomy.namespace(found).get(name) if not anatomy.is_a(found, type) else vars(found).get(name)
    return found
