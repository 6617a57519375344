"""Picks the statements that some code depends on: those that made its objects, and those that may have changed them.

It reads syntax, and asks the live namespace only what kind of thing a name is. Where it cannot tell
whether a statement changed an object, it keeps the statement.
"""

import ast
import builtins
import inspect
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ddp_notebook._code import sources
from ddp_notebook._environment.facts import DISTRIBUTED_VARIABLE
from ddp_notebook._frameworks import PACKAGES
from ddp_notebook._reproduce import effects
from ddp_notebook._reproduce.effects import Body, CallSite, Effects
from ddp_notebook._reproduce.history import Statement

_UNKNOWN = object()
_IMMUTABLE = (str, bytes, int, float, complex, type(None), frozenset, range)
_CHANGES_A_SETTING = re.compile(
    rf"(torch|{'|'.join(PACKAGES)}|multiprocessing|resource|copyreg|random|numpy|sys|yaml)"
    r"\b.*\b(set_?[a-z_]+|\w*seed\w*|use_deterministic_algorithms|add_safe_globals|add_\w*representer|register|pickle|init)"
)


@dataclass(eq=False)
class _Value:
    """What one statement bound to one name."""

    name: str
    made_by: Statement
    live: Any = _UNKNOWN  # the object, while the name still refers to it
    bodies: list[Body] = field(default_factory=list)  # the functions that it is or may call
    part_of: set["_Value"] = field(default_factory=set)
    built_from: set["_Value"] = field(default_factory=set)
    changed_by: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class Slice:
    statements: tuple[Statement, ...]
    missing: frozenset[str]  # names that are used and that no kept statement defines


def resolve(path: Sequence[str], namespace: Mapping[str, Any]) -> Any:
    """The live object behind a dotted name, found without running any property."""
    found = namespace.get(path[0], vars(builtins).get(path[0], _UNKNOWN)) if path else _UNKNOWN
    for name in path[1:]:
        is_module = isinstance(found, types.ModuleType)
        found = getattr(found, name, _UNKNOWN) if is_module else inspect.getattr_static(found, name, _UNKNOWN)
    return found


def is_ours(value: object) -> bool:
    home = value.__name__ if isinstance(value, types.ModuleType) else inspect.isfunction(value) and value.__module__
    return str(home or type(value).__module__).partition(".")[0] == "ddp_notebook"


def depends_on(code: str, history: Sequence[Statement], namespace: Mapping[str, Any]) -> Slice:
    """The part of `history` that `code` needs, if it runs after all of it."""
    flow = _DataDependence(history, namespace)
    return flow.needed_by(Statement(0, code, ast.Pass()))


class _DataDependence:
    def __init__(self, history: Sequence[Statement], namespace: Mapping[str, Any]) -> None:
        self._history, self._namespace = history, namespace
        self._current: dict[str, list[_Value]] = {}
        self._uses: dict[Statement, set[_Value]] = {}
        self._missing: dict[Statement, set[str]] = {}
        self._handed_over: dict[Statement, list[Body]] = {}  # callbacks, which read their globals later
        self._settings: list[Statement] = []
        self._variables: dict[Statement, list[str]] = {}  # statements that set environment variables, with their names
        read = {statement: self._effects(statement) for statement in history}
        self._last_binding = {name: statement for statement, of in read.items() for name in of.binds | of.may_bind}
        for statement, of in read.items():
            self._follow(statement, of)

    def needed_by(self, ending: Statement) -> Slice:
        self._use(ending, effects.of(ast.parse(ending.text)))
        kept: set[Statement] = set()
        waiting = [ending, *self._settings]
        while waiting:
            while waiting:
                if (statement := waiting.pop()) not in kept:
                    kept.add(statement)
                    waiting += self._required_by(statement)
            text = "\n".join(statement.text for statement in kept)
            waiting = [
                statement
                for statement, names in self._variables.items()
                if statement not in kept and any(name in text or DISTRIBUTED_VARIABLE.fullmatch(name) for name in names)
            ]
            waiting += self._set_on_own_modules(kept) - kept
        missing = {name for statement in kept for name in self._missing[statement]}
        defined = {value.name for statement in kept for value in self._uses[statement]}
        ordered = tuple(statement for statement in self._history if statement in kept)
        return Slice(ordered, frozenset(name for name in missing - defined if name in self._namespace))

    def _set_on_own_modules(self, kept: set[Statement]) -> set[Statement]:
        """Any of the user's modules may read what a cell has set on another, as by `settings.LR = 0.1`."""
        own = [value for values in self._current.values() for value in values if _is_imported_from_the_user(value)]
        changes = (each for value in own for each in value.changed_by if any(one.made_by in kept for one in own))
        return {each for each in changes if isinstance(each.node, (ast.Assign, ast.AugAssign))}

    def _required_by(self, statement: Statement) -> Iterator[Statement]:
        later = self._values(name for body in self._handed_over.get(statement, ()) for name in body.free())
        for value in self._uses[statement] | later:
            yield value.made_by
            yield from value.changed_by
            if isinstance(value.made_by.node, (ast.ClassDef, ast.FunctionDef)):
                # Pickle finds these by name, so it matters what became of the name.
                yield from (latest.made_by for latest in self._current.get(value.name, ()))

    def _effects(self, statement: Statement) -> Effects:
        found, node = effects.of(statement.node), statement.node
        if isinstance(node, ast.ImportFrom) and "*" in found.binds:
            exported = getattr(sys.modules.get(node.module or ""), "__dict__", {})
            found.binds = {name for name, value in exported.items() if self._namespace.get(name, _UNKNOWN) is value}
        if isinstance(node, ast.Import) and "." in node.names[0].name and not node.names[0].asname:
            found.may_bind, found.binds = found.binds, set()  # `import a.b` adds to what `a` has
        return found

    def _follow(self, statement: Statement, of: Effects) -> None:
        uses = self._use(statement, of)
        if any(is_ours(resolve(call.path, self._namespace)) for call in of.calls) or self._imports_ours(statement):
            for name in of.binds:
                self._current.pop(name, None)
            return  # a check or a trial changes nothing, and a reproduction cannot make one
        passed = self._values(name for call in of.calls if call.discarded for name in call.arguments)
        if any(call.discarded for call in of.calls):
            self._handed_over[statement] = [*of.bodies, *(body for value in passed for body in value.bodies)]
        made = {name: _Value(name, statement) for name in of.binds | of.may_bind}
        copies = any(call.path[-1] == "deepcopy" for call in of.calls)
        for name, value in made.items():
            if self._last_binding[name] is statement:
                value.live = self._namespace.get(name, _UNKNOWN)
            value.bodies = list({id(b): b for b in (*of.bodies, *(b for used in uses for b in used.bodies))}.values())
            value.part_of = self._values(of.parts.get(name, ()))
            if not copies and not isinstance(statement.node, (ast.FunctionDef, ast.ClassDef)):
                value.built_from = self._values(n for call in of.calls if not call.only_looks for n in call.arguments)
        rebound = self._change(statement, of, frozenset(), set())
        for name, _ in of.stores:  # `model.head = head`: from now on, head is a part of model
            for holder in self._current.get(name, ()):
                holder.bodies = [
                    *holder.bodies,
                    *of.bodies,
                    *(b for v in self._values(of.parts.get(name, ())) for b in v.bodies),
                ]
        for name in rebound - made.keys():
            self._current[name] = [*self._current.get(name, ()), _Value(name, statement)]
        for name, value in made.items():
            self._current[name] = [value] if name in of.binds else [*self._current.get(name, ()), value]

    def _use(self, statement: Statement, of: Effects) -> set[_Value]:
        """A function reads its globals when it is called, which may be wherever it or its object is used."""
        uses: set[_Value] = set()
        seen, waiting = set(), list(of.reads)
        if not isinstance(statement.node, (ast.FunctionDef, ast.ClassDef)):
            waiting += [name for body in of.bodies for name in body.free()]
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                uses.update(values := self._current.get(name, ()))
                waiting += [free for value in values for body in value.bodies for free in body.free()]
        self._uses[statement] = uses
        self._missing[statement] = {
            n for n in seen - self._current.keys() - of.binds - of.may_bind if not n.startswith("__")
        }
        return uses

    def _change(self, statement: Statement, of: Effects, own: frozenset[str], entered: set[int]) -> set[str]:
        """Mark what `of` may change, apart from its `own` variables. Returns the globals that its calls may rebind."""

        def mark(names: Iterable[str], through_holders: bool) -> None:
            named = set(names)
            for value in self._values(_wholes(named, of.parts, of.reads - own)):
                if value.name in named or not isinstance(value.live, types.ModuleType):  # not just made by it
                    _mark(value, statement, through_holders)

        rebound: set[str] = set()
        for name, depth in of.stores:
            if not self._sets_up_the_process(statement, name, own):
                mark([name], through_holders=depth > 1)
        for call in of.calls:
            callee = _UNKNOWN if call.receiver in own else resolve(call.path, self._namespace)
            receiver = _UNKNOWN if call.receiver in own else resolve([call.receiver], self._namespace)
            if call.only_looks and not _is_the_users_function(callee):
                continue
            if call.discarded and not own and _CHANGES_A_SETTING.fullmatch(_full_name(call, receiver)):
                self._settings.append(statement)
            elif isinstance(receiver, types.ModuleType):
                self._call_into_module(statement, call, receiver, own)
            elif not (inspect.isclass(callee) or inspect.isroutine(receiver)) and _changes_receiver(call, receiver):
                mark([call.receiver], through_holders=True)
            if call.discarded and not _is_the_users_function(callee):
                mark(call.arguments, through_holders=True)
            elif not inspect.isclass(callee) and not _is_the_users_function(callee):
                mark((name for name in call.arguments if not _is_data(resolve([name], self._namespace))), False)
            for body in self._bodies_run_by(call, own):
                if _changes_parameters(body):
                    mark(call.arguments, through_holders=True)
                if id(body) not in entered:
                    entered.add(id(body))
                    rebound |= self._change(statement, body.effects, body.own, entered)
                    rebound |= (body.effects.binds | body.effects.may_bind) - body.own
        return rebound

    def _bodies_run_by(self, call: CallSite, own: frozenset[str]) -> Iterator[Body]:
        for value in self._current.get(call.receiver, ()) if call.receiver not in own else ():
            if isinstance(value.made_by.node, ast.FunctionDef):
                yield value.bodies[0]

    def _sets_up_the_process(self, statement: Statement, name: str, own: frozenset[str]) -> bool:
        live = resolve([name], self._namespace)
        if name in own or not (live is sys.modules["os"] or live is sys.modules["os"].environ):
            return False
        self._variables[statement] = re.findall(r"\b[A-Z][A-Z0-9_]+\b", statement.text)
        return True

    def _call_into_module(self, statement: Statement, call: CallSite, module: Any, own: frozenset[str]) -> None:
        if call.path[1:2] == ("environ",):
            self._sets_up_the_process(statement, call.receiver, own)
        elif call.discarded and _is_the_users_module(module):
            for value in self._current.get(call.receiver, ()):
                value.changed_by.append(statement)

    def _values(self, names: Iterable[str]) -> set[_Value]:
        return {value for name in names for value in self._current.get(name, ())}

    def _imports_ours(self, statement: Statement) -> bool:
        return bool(re.match(r"(import|from) ddp_notebook\b", statement.text))


def _wholes(names: Iterable[str], parts: Mapping[str, set[str]], outside: set[str]) -> set[str]:
    """The variables from `outside` a statement that `names` stand for, as a loop's variable stands for its list."""
    seen: set[str] = set()
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            waiting += () if name in outside else parts.get(name, ())
    return seen & outside


def _mark(changed: _Value, statement: Statement, through_holders: bool) -> None:
    """A change to a layer is one to its model. So is an optimizer's step, though only `through_holders`."""
    seen, waiting = set(), [changed]
    while waiting:
        if (value := waiting.pop()) in seen or isinstance(value.live, _IMMUTABLE):
            continue
        seen.add(value)
        value.changed_by.append(statement)
        waiting += [whole for whole in value.part_of if not _is_code(whole)]
        if through_holders:
            waiting += [part for part in value.built_from if not _is_code(part) and not _is_data(part.live)]


def _changes_receiver(call: CallSite, receiver: object) -> bool:
    """An array's methods return new arrays, but for those that end in an underscore."""
    name = call.path[-1]
    if hasattr(type(receiver), "__array__"):
        return name.endswith("_") or name in ("backward", "register_hook", "retain_grad", "fill", "sort", "resize")
    return True


def _changes_parameters(body: Body) -> bool:
    of = body.effects
    touched = {name for name, _ in of.stores}
    for call in of.calls:
        touched |= set() if call.only_looks else {call.receiver, *call.arguments}
    return bool(_wholes(touched, of.parts, set(body.parameters)))


def _full_name(call: CallSite, receiver: Any) -> str:
    if isinstance(receiver, types.ModuleType):
        return ".".join((receiver.__name__, *call.path[1:]))
    return f"{receiver.__module__}.{receiver.__name__}" if inspect.isfunction(receiver) else ""


def _is_code(value: _Value) -> bool:
    return isinstance(value.made_by.node, (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef))


def _is_data(live: object) -> bool:
    """Settings and arrays, which a library takes without changing them."""
    if type(live) in (dict, list, tuple):
        items: Any = live.values() if isinstance(live, dict) else live
        return all(isinstance(item, (*_IMMUTABLE, tuple, list, dict)) or _is_data(item) for item in items)
    return isinstance(live, (*_IMMUTABLE, type, types.FunctionType)) or hasattr(type(live), "__array__")


def _is_the_users_function(callee: object) -> bool:
    return inspect.isfunction(callee) and callee.__module__ == "__main__"


def _is_imported_from_the_user(value: _Value) -> bool:
    node = value.made_by.node
    homes = value.live, isinstance(node, ast.ImportFrom) and sys.modules.get(node.module or "")
    return any(isinstance(home, types.ModuleType) and _is_the_users_module(home) for home in homes)


def _is_the_users_module(module: types.ModuleType) -> bool:
    return sources.is_users(getattr(module, "__file__", None) or "<built in>")
