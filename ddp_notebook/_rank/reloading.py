"""Brings a live rank's objects up to date when a class is defined again, or a module is edited."""

import collections
import gc
import sys
import types
from typing import Any

from ddp_notebook._code import sources
from ddp_notebook._payload import reuse
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Note


def reload(name: str, text: str) -> None:
    """As autoreload does: functions that were taken from the module get their new code, and objects their new class."""
    if (module := sys.modules.get(name)) is None:
        return
    namespace, file = vars(module), str(module.__file__)
    before, old_functions = dict(namespace), _functions(namespace)
    try:
        exec(compile(text, file, "exec", dont_inherit=True), namespace)
    except Exception as error:  # the user's module ran
        namespace.update(before)
        outbox.post(Note(f"The ranks keep the old {name}, since reloading it raised {type(error).__name__}: {error}"))
        return
    sources.adopt_cells({file: (file, text)})
    new_functions = collections.defaultdict(list)
    for function in _functions(namespace) - old_functions:
        new_functions[function.__code__.co_name, function.__qualname__, function.__code__.co_freevars].append(function)
    for old in old_functions:
        match new_functions[old.__code__.co_name, old.__qualname__, old.__code__.co_freevars]:
            case [new] if "<" not in old.__qualname__:
                old.__code__, old.__defaults__, old.__kwdefaults__ = new.__code__, new.__defaults__, new.__kwdefaults__
    successors = {id(old): namespace[key] for key, old in before.items() if adopt(old, namespace.get(key))}
    for names in (reuse.variables(), *(vars(each) for each in list(sys.modules.values()) if reuse.is_users(each))):
        names.update({key: successors[id(value)] for key, value in names.items() if id(value) in successors})


def _functions(namespace: dict[str, Any]) -> set[types.FunctionType]:
    holders = gc.get_referrers(namespace)
    return {each for each in holders if type(each) is types.FunctionType and each.__globals__ is namespace}


def adopt(old: Any, new: Any) -> bool:
    """The instances and subclasses of a class take on its new definition. Returns whether `new` is one."""
    if not (issubclass(type(old), type) and issubclass(type(new), type)) or old is new or old in new.__mro__:
        return False
    if (old.__module__, old.__qualname__) != (new.__module__, new.__qualname__) or hasattr(old, "_member_map_"):
        return False
    try:
        for subclass in type.__subclasses__(old):
            subclass.__bases__ = tuple(new if base is old else base for base in subclass.__bases__)
        for instance in gc.get_referrers(old):
            if type(instance) is old:
                object.__setattr__(instance, "__class__", new)
    except TypeError:
        outbox.note(f"The objects of {new.__name__} keep its old definition, since its slots or bases have changed.")
    return True
