"""Compares a live object with what it was before a cell ran. A change is harm unless it is shown to be none."""

import functools
import gc
import inspect
import io
import itertools
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from ddp_notebook._check import assigning
from ddp_notebook._check.mending.patch import Workspace
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.transports import plain
from ddp_notebook._code import sources
from ddp_notebook._internals import multiprocessing_state, torch_pickling

_NAMES = ("__module__", "__qualname__", "_is_fork_ctx")  # by which a definition is sent; whether a lock may be
_METHODS = (types.FunctionType, types.WrapperDescriptorType, types.MethodDescriptorType)
_UNUSED_BY_PROGRAMS = {"__del__", "__setstate__", "__length_hint__"}
_DEEPEST = 8
_ABSENT = object()


class Harm(NamedTuple):
    reason: str
    objects: tuple[int, ...]  # by id: what was harmed, then its holders up to the root


class _Recorded(NamedTuple):
    obj: Any
    holder: int | None
    items: list[Any]
    attributes: dict[Any, Any]
    state: object


class ObjectSnapshot:
    """The object, all that it leads to, and what the notebook's variables are bound to."""

    def __init__(self, root: object, workspace: Workspace) -> None:
        self._root, self._workspace, self._variables = root, workspace, dict(workspace.names)
        self._recorded: dict[int, _Recorded] = {}
        # Replaced objects that nobody else may go on using, each with its replacement and its holder.
        self._given_up: dict[int, tuple[Any, Any, int | None]] = {}
        bulk = plain.BulkFilter({}, anatomy.ATOMS, anatomy.CONTAINERS, lambda kind: True)
        pending: list[tuple[Any, int | None]] = [(root, None)]
        while pending:
            obj, holder = pending.pop()
            if type(obj) in anatomy.ATOMS or id(obj) in self._recorded or _is_foreign(obj):
                continue
            found = self._recorded[id(obj)] = _Recorded(obj, holder, _items(obj), _attributes(obj), _state(obj))
            is_large = type(obj) in plain.SIFTED and len(obj) >= plain.LARGE
            parts = anatomy.contents(obj, bulk.kept(obj)) if is_large else found.items
            pending += ((part, id(obj)) for part in (*parts, *found.attributes.values()))

    def harms(self, root: object) -> tuple[Harm, ...]:
        """`root` is what the object's name means now."""
        found = list(self._replaced(self._root, root, None))
        for name, value in self._variables.items():
            found += self._replaced(value, self._workspace.names.get(name, _ABSENT), None)
        for before in self._recorded.values():
            found += self._changes(before)
        return (*found, *self._other_holders(root))

    def _changes(self, before: _Recorded) -> Iterator[Harm]:
        obj, items, attributes = before.obj, _items(before.obj), _attributes(before.obj)
        if type(obj) is types.FunctionType:  # the cell's imports may give a meaning to more of the names in its code
            attributes = {step: attributes.get(step, _ABSENT) for step in before.attributes}
        if (
            len(items) != len(before.items)
            or attributes.keys() != before.attributes.keys()
            or _state(obj) != before.state
        ):
            yield self._harm(obj, before.holder, "would not hold what it does now")
            return
        pairs: Any = ()
        if any(map(operator.is_not, before.items, items)):
            pairs = zip(before.items, items, strict=True)
            if anatomy.is_a(obj, set):
                pairs = zip(_without(before.items, items), _without(items, before.items), strict=True)
        for old, new in itertools.chain(pairs, ((old, attributes[key]) for key, old in before.attributes.items())):
            if old is not new:
                yield from self._replaced(old, new, id(obj))

    def _replaced(self, old: Any, new: Any, holder: int | None) -> Iterator[Harm]:
        if old is new or (type(old) in anatomy.ATOMS and type(old) is type(new) and repr(old) == repr(new)):
            return
        if (before := _fixed_parts(old)) and len(before) == len(after := _fixed_parts(new)):
            for pair in zip(before, after, strict=True):
                yield from self._replaced(pair[0], pair[1], id(old) if id(old) in self._recorded else holder)
        elif _wraps(new, old):
            if anatomy.lookup(type(old), "__next__"):
                self._given_up[id(old)] = old, new, holder
        elif (state := multiprocessing_state.of_semaphore(old)) is not None:
            if state != multiprocessing_state.of_semaphore(new):
                yield self._harm(old, holder, "is in use, and a new one would not be")
            elif self._workspace.has_forks:
                yield self._harm(old, holder, "would no longer be shared with the processes that were forked from here")
            self._given_up[id(old)] = old, new, holder
        elif definitions.is_definition(old):
            if _behaviour(old) != _behaviour(new):
                yield self._harm(old, holder, "would run other code, or see other variables")
        elif torch_pickling.is_tensor(old) and old.requires_grad:
            yield self._harm(old, holder, "would lose its graph, and stop learning")
        else:
            yield self._harm(old, holder, "would be replaced by another object")

    def _other_holders(self, root: object) -> Iterator[Harm]:
        if not self._given_up:
            return
        modules = [anatomy.namespace(module) for module in list(sys.modules.values())]
        hidden = getattr(sources.shell(), "user_ns_hidden", ())
        starts = [("another part of the object", root)]
        starts += [(name, value) for name, value in self._workspace.names.items() if name not in hidden]
        for module in modules:
            if module is not self._workspace.names and sources.is_users(module.get("__file__") or "<>"):
                starts += [(f"{module.get('__name__')}.{name}", value) for name, value in module.items()]
        seen = {id(self._workspace.names), *map(id, modules), *(id(new) for _, new, _ in self._given_up.values())}
        for name, start in starts:
            level = [start]
            while level:
                for key in self._given_up.keys() & map(id, level):
                    old, _, holder = self._given_up[key]
                    yield self._harm(old, holder, f"would no longer be shared with {name}")
                fresh = {id(each): each for each in filter(gc.is_tracked, level) if id(each) not in seen}
                seen.update(fresh)
                level = gc.get_referents(*itertools.filterfalse(_is_foreign, fresh.values()))

    def _harm(self, obj: Any, holder: int | None, what: str) -> Harm:
        objects = [id(obj)]
        while holder is not None:
            objects.append(holder)
            holder = self._recorded[holder].holder
        return Harm(f"the {definitions.name_of(obj)} here {what}", tuple(objects))


def _is_foreign(obj: object) -> bool:
    """What belongs to Python, a library or the kernel, and leads to all of them."""
    if anatomy.is_a(obj, type):
        return not definitions.is_users(obj)
    return anatomy.is_a(obj, (types.ModuleType, types.TracebackType)) or assigning.is_kernel_type(type(obj))


def _items(obj: Any) -> list[Any]:
    return list(itertools.chain.from_iterable(anatomy.columns(obj)))


def _attributes(obj: Any) -> dict[Any, Any]:
    """With its class, and without what only decides how it is sent."""
    skipped = [*_NAMES, *definitions.HOOKS, "__slotnames__"] if anatomy.is_a(obj, type) else [*_NAMES]
    if type(obj) is types.FunctionType and not definitions.is_users(obj):
        skipped += obj.__code__.co_names
    return {step: value for step, value in anatomy.attributes(obj) if step.attribute not in skipped} | {None: type(obj)}


def _state(obj: Any) -> object:
    """What native code keeps."""
    if torch_pickling.is_tensor(obj):
        return torch_pickling.facts(obj), torch_pickling.revision(obj)
    if type(obj) is types.GeneratorType:
        return inspect.getgeneratorstate(obj), obj.gi_frame and obj.gi_frame.f_lasti
    if type(obj) is io.FileIO:  # beneath every open file
        return obj.closed
    return None


def _without(items: list[Any], others: list[Any]) -> list[Any]:
    known = set(map(id, others))
    return [item for item in items if id(item) not in known]


def _fixed_parts(obj: Any) -> tuple[Any, ...]:
    """All that there is to an object that cannot change, so that another with the same parts will do."""
    if anatomy.is_a(obj, tuple):
        return type(obj), *tuple.__iter__(obj)
    if type(obj) is functools.partial:
        return obj.func, obj.args, tuple(obj.keywords.items())
    if type(obj) is types.MethodType:
        return obj.__func__, (obj.__self__,), ()
    return (obj.__name__, obj.__self__) if type(obj) is types.BuiltinMethodType else ()


def _wraps(new: Any, old: Any) -> bool:
    """Whether it holds the old one, and has all its methods."""
    if not any(value is old for _, value in anatomy.attributes(new)):
        return False
    methods = {name for base in type(old).__mro__ for name, value in vars(base).items() if type(value) in _METHODS}
    return all(hasattr(type(new) if name.startswith("__") else new, name) for name in methods - _UNUSED_BY_PROGRAMS)


def _behaviour(obj: Any, depth: int = _DEEPEST) -> object:
    """Equal for definitions that do the same, wherever they were typed."""
    inner = functools.partial(_behaviour, depth=depth - 1)
    if type(obj) in anatomy.ATOMS or not depth:
        return repr(obj) if depth else None
    if type(obj) is types.CodeType:
        return obj.co_code, obj.co_names, obj.co_varnames, inner(obj.co_consts)
    if type(obj) is types.FunctionType:
        parts = [
            value
            for step, value in anatomy.attributes(obj)
            if step.attribute != "__class__" and not step.after.startswith(".__globals__")
        ]
        home = obj.__globals__.get("__name__")  # generated methods, as a named tuple's, have globals of their own
        return inner(obj.__code__), id(obj.__globals__) if home in sys.modules else home, inner(parts)
    if anatomy.is_a(obj, type) and definitions.is_users(obj):
        own = {
            name: value for name, value in vars(obj).items() if not name.startswith(("__", "_abc_")) or callable(value)
        }
        return inner(obj.__bases__), {
            name: inner(value) for name, value in own.items() if name not in definitions.HOOKS
        }
    if type(obj) in (*anatomy.CONTAINERS, staticmethod, classmethod, property):
        return [inner(value) for _, value in anatomy.parts(obj)], inner(list(obj)) if type(obj) is dict else None
    return type(obj) if inspect.isdatadescriptor(obj) else id(obj)
