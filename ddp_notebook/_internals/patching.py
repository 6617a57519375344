"""The one piece that changes others' code. A function gets one wrapper, however many put something around it."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from ddp_notebook._internals.lookup import Name

Around = Callable[..., Any]  # it is given the function below it, and then the call's arguments
Target = Name | str | tuple[Any, str]  # a string is `module:Class.attribute`; a tuple is an owner and an attribute
_INHERITED: Any = object()
_wrappers: dict[tuple[int, str], "_Wrapper"] = {}
_standing: dict["Patch", str] = {}


class Patch(contextlib.ExitStack):
    """It lasts until it is closed, as by the end of a `with` block, or else for the life of the process."""


def wrap(target: Target, around: Around, *, below: bool = False, finish: Callable[[Any], Any] | None = None) -> Patch:
    """Calls to the target become `around(original, *args, **kwargs)`, above any earlier ones unless `below`.

    A module that is not imported yet is patched when it is. A name that is missing is reported, and left at that.
    `finish` decorates the wrapper, as to hide it from torch.compile.
    """

    def apply(patch: Patch, owner: Any, name: str) -> None:
        wrapper = _wrappers.get((id(owner), name))
        if wrapper is None or inspect.getattr_static(owner, name) is not wrapper.installed:  # or another's is on top
            wrapper = _wrappers[id(owner), name] = _Wrapper(owner, name)
        wrapper.add(around, below, finish)
        patch.callback(wrapper.remove, around)

    return _patch(target, apply)


def replace(target: Target, value: object, *, create: bool = False) -> Patch:
    """With `create`, the owner need not have the name."""

    def apply(patch: Patch, owner: Any, name: str) -> None:
        patch.callback(_set, owner, name, vars(owner).get(name, _INHERITED))
        _set(owner, name, value)

    return _patch(target, apply, create)


def replace_in(owners: tuple[Any, ...], /, **replacements: object) -> Patch:
    """In each of `owners` that has such a name of its own. Which of them do depends on the version."""
    patch = Patch()
    for owner in owners:
        for name in replacements.keys() & vars(owner).keys():
            patch.enter_context(replace((owner, name), replacements[name]))
    return patch


def when_imported(module: str, then: Callable[[Any], object]) -> None:
    """At once, if it has been."""
    wrapt.register_post_import_hook(then, module)


def standing() -> list[str]:
    """What is patched now, once for each patch."""
    return sorted(_standing.values())


def _patch(target: Target, apply: Callable[[Patch, Any, str], None], create: bool = False) -> Patch:
    patch, is_closed = Patch(), list[bool]()
    patch.callback(is_closed.append, True)

    def apply_to(owner: Any, name: str) -> None:
        apply(patch, owner, name)
        _standing[patch] = f"{getattr(owner, '__qualname__', getattr(owner, '__name__', type(owner).__name__))}.{name}"
        patch.callback(_standing.pop, patch)

    def apply_by_name(name: Name, _: object) -> None:
        if is_closed:
            return
        if name.is_there or (create and name.owner is not None):
            apply_to(name.owner, name.attribute)
        else:
            name.report_missing()

    if not isinstance(target, tuple):
        name = Name(target) if isinstance(target, str) else target
        when_imported(name.module, functools.partial(apply_by_name, name))
    elif create or hasattr(*target):
        apply_to(*target)
    else:
        Name(f"{getattr(target[0], '__module__', None) or target[0].__name__}:{target[1]}").report_missing()
    return patch


class _Wrapper:
    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name, self._before = owner, name, vars(owner).get(name, _INHERITED)
        self._original = self._call = getattr(owner, name)
        self._arounds: list[Around] = []
        self._finishes: list[Callable[[Any], Any]] = []
        self._is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        self.installed: Any = None

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        self._function: Any = wrapper

    def add(self, around: Around, below: bool, finish: Callable[[Any], Any] | None) -> None:
        self._arounds.insert(0 if below else len(self._arounds), around)
        self._chain()
        if is_new := finish is not None and finish not in self._finishes:
            self._finishes.append(finish)
            self._function = finish(self._function)
        if is_new or self.installed is None:
            function = functools.wraps(self._original)(self._function)
            self._install(staticmethod(function) if self._is_static else function)

    def remove(self, around: Around) -> None:
        self._arounds.remove(around)
        self._chain()
        if not self._arounds and inspect.getattr_static(self._owner, self._name) is self.installed:
            self._install(self._before)
            self.installed = None

    def _chain(self) -> None:
        call = self._original
        for around in self._arounds:
            call = functools.update_wrapper(functools.partial(around, call), self._original, updated=())
        self._call = call

    def _install(self, value: Any) -> None:
        for package in list(_exporters(self._owner, self._name)):
            _set(package, self._name, value)
        _set(self._owner, self._name, value)
        self.installed = value


def _exporters(owner: Any, name: str) -> Iterator[Any]:
    """The packages above a module that offer its function as their own."""
    path = owner.__name__ if inspect.ismodule(owner) else ""
    while path := path.rpartition(".")[0]:
        if (package := sys.modules.get(path)) and vars(package).get(name) is getattr(owner, name):
            yield package


def _set(owner: Any, name: str, value: Any) -> None:
    if value is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
