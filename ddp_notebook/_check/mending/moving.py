"""Copies classes and top-level functions into the module, with the imports and globals that they need."""

import __future__

import abc
import ast
import functools
import re
import sys
import types
from typing import Any

from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame import causes
from ddp_notebook._check.mending import source, values
from ddp_notebook._check.mending.module import ModuleEntry
from ddp_notebook._check.mending.patch import PatchDraft
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.transports import importability
from ddp_notebook._code import sources

_WHOLE_ON_IMPORT = ("torch", "numpy", "os")  # importing these brings the submodules that programs use


class Needs:
    """Collects the entries that one statement of the module needs."""

    def __init__(self, draft: PatchDraft) -> None:
        self.draft, self.module = draft, draft.module
        self.names: list[str] = []

    def use(self, name: str) -> str:
        self.names.append(self.module.bind(f"import {name}", ModuleEntry("import", f"import {name}")))
        return name

    def entry(self, text: str, scope: dict[str, Any], home: dict[str, Any], live: str = "") -> ModuleEntry:
        """`scope` has the variables that the statement captured, and `home` its globals."""
        at_once = set(source.used_at_once(ast.parse(text)))
        for name in source.globals_in(text):
            if name in scope:
                self._provide(name, scope[name], {}, text, at_once)
            elif name in home and not (name == "open" and not definitions.is_users_object(home[name])):  # IPython's
                self._provide(name, home[name], home, text, at_once)
        return ModuleEntry("definition", text, tuple(self.names), tuple(n for n in self.names if n in at_once), live)

    def postpone_annotations(self, functions: list[types.FunctionType]) -> None:
        if any(each.__code__.co_flags & __future__.annotations.compiler_flag for each in functions):
            line = "from __future__ import annotations"
            self.names.append(self.module.bind(line, ModuleEntry("import", line)))

    def _provide(self, name: str, value: Any, home: dict[str, Any], text: str, at_once: set[str]) -> None:
        if name.startswith("__") and name.endswith("__"):
            return
        if anatomy.is_a(value, types.ModuleType):
            self._import(name, value, text)
            return
        is_variable = home is self.draft.workspace.names  # which a later cell may bind again
        if found := values.home_of(value) or _global_of(home, name) or _library_global(value):
            line = f"from {found[0]} import {found[1]}" + (f" as {name}" if name != found[1] else "")
            self.names.append(self.module.bind(name, ModuleEntry("import", line)))
            is_variable &= name != found[1] and causes.named(value) is value
        elif anatomy.is_a(value, type) or source.behind(value, name) or is_top_level(value):
            moved = move(self.draft, value, name)
            alias = ModuleEntry("definition", f"{name} = {moved}", (moved,), (moved,))
            self.names.append(name if moved == name else self.module.bind(name, alias))
        elif type(value) is types.FunctionType and value.__code__.co_name == "<lambda>" and not value.__closure__:
            self.names.append(self._lambda(name, value))
        elif (
            is_variable
            and source.is_typed(name, value)
            and not self.draft.workspace.holds_secret(f"{name} = {value!r}")
        ):
            # For a process that imports the module without being sent anything, as in loading a saved pickle.
            self.names.append(self.module.bind(name, ModuleEntry("value", f"{name} = {value!r}")))
        elif name in at_once or not is_variable:
            self.names.append(self.module.bind(name, self._value(name, value)))
        if is_variable:
            self.send(name)

    def send(self, name: str) -> None:
        self.names.append(self.module.bind(f"send {name}", ModuleEntry("sent", name)))

    def _lambda(self, name: str, function: types.FunctionType) -> str:
        if self.module.moved.get(id(function)) != name:
            self.module.moved[id(function)] = name
            text = f"{name} = {ast.unparse(source.of_function(function).node)}"
            live = _live(self.draft, function, name)
            self.module.bind(name, Needs(self.draft).entry(text, {}, function.__globals__, live))
        return name

    def _import(self, name: str, module: types.ModuleType, text: str) -> None:
        real = module.__name__
        if real == self.module.name or importability.missing(real, "", inherits=True):
            raise Cannot(f"It uses the module {real}, which a new process cannot import.")
        package, _, last = real.rpartition(".")
        line = f"from {package} import {last}" if package and last == name else f"import {real} as {name}"
        self.names.append(self.module.bind(name, ModuleEntry("import", f"import {real}" if real == name else line)))
        if real.partition(".")[0] not in _WHOLE_ON_IMPORT:
            for chain in re.findall(rf"(?<![\w.]){name}((?:\.\w+)+)", text):
                parts = (real + chain).split(".")
                inner = (".".join(parts[:count]) for count in range(len(parts), real.count(".") + 1, -1))
                if used := next((each for each in inner if each in sys.modules), None):
                    self.use(used)

    def _value(self, name: str, value: Any) -> ModuleEntry:
        inner = Needs(self.draft)
        try:
            text = values.expression(value, inner.use)
        except Cannot as reason:
            raise Cannot(str(reason) or f"Its definition takes {name}, which cannot be written as source.") from None
        return ModuleEntry("value", f"{name} = {text}", tuple(inner.names))


def _global_of(home: dict[str, Any], name: str) -> tuple[str, str] | None:
    module = home.get("__name__")
    if not isinstance(module, str) or module in sources.MAIN_MODULES:
        return None
    return None if importability.missing(module, name, inherits=True) else (module, name)


def _library_global(value: Any) -> tuple[str, str] | None:
    """Such as loguru's `logger`, or `typing.Optional`."""
    package = definitions.package_of(type(value))
    if package == "builtins" or definitions.is_users(type(value)):
        return None
    held = anatomy.namespace(sys.modules.get(package)).items()
    return next(((package, name) for name, each in held if each is value and not name.startswith("_")), None)


def is_top_level(function: Any) -> bool:
    """Whether its name leads to it, in a module that another process may lack."""
    return callable(function) and bool(source.behind(function, causes.qualified_name(function)))


def move(draft: PatchDraft, definition: Any, name: str = "") -> str:
    """Returns its name in the module."""
    if known := draft.module.moved.get(id(definition)):
        return known
    if anatomy.is_a(definition, type):
        return _class(draft, definition)
    function = source.behind(definition, name) or source.behind(definition, causes.qualified_name(definition))
    if function is None:
        raise Cannot(f"No source was found for {name or causes.qualified_name(definition)}.")
    name, written, needs = function.__code__.co_name, source.of_function(function), Needs(draft)
    _claim(draft, definition, name)
    keep_defaults(written.node, function, needs)
    needs.postpone_annotations([function])
    entry = needs.entry(written.text, {}, function.__globals__, _live(draft, definition, name))
    return draft.module.bind(name, entry)


def _claim(draft: PatchDraft, definition: Any, name: str) -> None:
    if draft.module.reserve(id(definition), name) != name:
        raise Cannot(f"Two different definitions that must move are both called {name}.")


def _live(draft: PatchDraft, definition: Any, name: str) -> str:
    return name if draft.workspace.names.get(name) is definition else ""


def _class(draft: PatchDraft, kind: type) -> str:
    name, path = definitions.name_of(kind), causes.qualified_name(kind)
    if "." in path.rpartition("<locals>.")[2]:
        raise Cannot(f"{name} is defined inside another class.")
    written = source.of_class(kind, is_current="<locals>" in path or causes.named(kind) is kind)
    _claim(draft, kind, name)
    methods, needs = source.own_methods(kind), Needs(draft)
    home = methods[0].__globals__ if methods else vars(sys.modules[kind.__module__])
    scope = {key: value for method in methods for key, value in anatomy.captured(method).items()}
    later = []
    if isinstance(written.node, ast.ClassDef):
        bases = zip(written.node.bases, kind.__bases__, strict=False) if "__orig_bases__" not in vars(kind) else ()
        scope |= {node.id: base for node, base in bases if isinstance(node, ast.Name) and home.get(node.id) is not base}
        scope = {
            key: value for key, value in scope.items() if value is not vars(sys.modules["builtins"]).get(key, scope)
        }
        for method in methods:
            for node in written.node.body:
                if isinstance(node, source.Function) and source.is_of(node, method):
                    keep_defaults(node, method, needs)
        later = _set_later(kind, written.node, methods, needs)
    needs.postpone_annotations(methods)
    text = "\n\n\n".join([written.text, *(["\n".join(later)] if later else [])])
    return draft.module.bind(name, needs.entry(text, scope | {name: kind}, home, _live(draft, kind, name)))


def _set_later(kind: type, node: ast.ClassDef, methods: list[Any], needs: Needs) -> list[str]:
    """Assignments for the methods that the class would not get from its source. Its data is sent along with it."""
    typed = {
        target.id
        for each in node.body
        if isinstance(each, (ast.Assign, ast.AnnAssign))
        for target in (each.targets if isinstance(each, ast.Assign) else [each.target])
        if isinstance(target, ast.Name)
    }
    lines = []
    for name, value in vars(kind).items():
        if type(value) is types.FunctionType:
            if name in typed or name.startswith(("__annotate", "__reduce")):  # the other side does not send it
                continue
            if definitions.is_users(value) and is_top_level(value) and value not in methods:
                needs.names.append(move(needs.draft, value))
                lines.append(f"{node.name}.{name} = {needs.names[-1]}")
            elif value.__code__.co_name == "<lambda>":
                lines.append(f"{node.name}.{name} = {ast.unparse(source.of_function(value).node)}")
        elif name.startswith("_") or anatomy.lookup(type(value), "__get__") or anatomy.is_a(value, type):
            continue
        elif (
            values.is_plain(value) if name in typed else type(kind) in (type, abc.ABCMeta)
        ):  # a metaclass makes its own
            needs.send(f"{node.name}.{name}")
    return lines


def keep_defaults(node: source.Function | ast.Lambda, function: types.FunctionType, needs: Needs) -> None:
    """A default was evaluated when the function was defined, and its variable may have moved on."""
    keep = functools.partial(_default, function.__globals__, needs)
    if len(node.args.defaults) == len(function.__defaults__ or ()):
        node.args.defaults = list(map(keep, node.args.defaults, function.__defaults__ or ()))
    named = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    stored = function.__kwdefaults__ or {}
    node.args.kw_defaults = [keep(each, stored[arg.arg]) if each and arg.arg in stored else each for arg, each in named]


def _default(home: dict[str, Any], needs: Needs, node: ast.expr, value: Any) -> ast.expr:
    is_settled = not any(isinstance(each, ast.Name) for each in ast.walk(node))
    if is_settled or (isinstance(node, ast.Name) and home.get(node.id, home) is value):
        return node
    try:
        return ast.parse(values.expression(value, needs.use), mode="eval").body
    except Cannot:
        if isinstance(node, ast.Name) and node.id in home:
            raise Cannot(f"The default {node.id} has been rebound since the function was defined.") from None
        return node
