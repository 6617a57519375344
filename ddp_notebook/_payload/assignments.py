"""What the notebook has set on the user's own modules, as by `settings.LR = 0.1`. A rank imports those afresh."""

import ast
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ddp_notebook._code import cells, sources
from ddp_notebook._internals import patching

_UNPARSED = (SyntaxError, ValueError, RecursionError, MemoryError)
_CHANGING = ("update", "setdefault", "append", "extend", "insert")  # methods of dicts and lists


class Access(NamedTuple):
    key: Any
    is_item: bool = False  # and no attribute

    def of(self, owner: Any) -> Any:
        return owner[self.key] if self.is_item else getattr(owner, self.key)


class Assignment(NamedTuple):
    module: str
    path: tuple[Access, ...]
    value: Any  # as it is in the notebook now
    importers: tuple[str, ...]  # modules that have taken the new value, by `from settings import LR`

    def __str__(self) -> str:
        return self.module + "".join(f"[{key!r}]" if is_item else f".{key}" for key, is_item in self.path)


def in_the_notebook() -> tuple[Assignment, ...]:
    """Only the cells can tell a value that was set from one whose file has been edited since."""
    shell = sources.shell()
    history = shell.history_manager.input_hist_parsed if shell else ()
    stores = dict.fromkeys(each for cell in history for each in _stores(cell) if each[0] in shell.user_ns)
    modules = _users_modules() if stores else {}
    spelled = set[object]().union(*map(_spelled, history if modules else ()))
    found: dict[str, Assignment] = {}
    for name, path in stores:
        for module, start in _holders(shell.user_ns[name], modules):
            with contextlib.suppress(Exception):  # the user's properties run, and the line may have failed as well
                found |= {str(each): each for each in _resolved(module, (*start, *path), modules, spelled)}
    return tuple(found.values())


def repeat(assignments: Sequence[Assignment], note: Callable[[str], None]) -> None:
    """In a rank. A module that the code never imports is left alone."""

    def assign(assignment: Assignment, owner: Any) -> None:
        *way, (key, is_item) = assignment.path
        try:
            owner = functools.reduce(lambda held, access: access.of(held), way, owner)
            owner.__setitem__(key, assignment.value) if is_item else setattr(owner, key, assignment.value)
        except Exception as error:  # the user's properties ran, or the file has changed
            note(f"The notebook has set {assignment}, and the ranks could not: {error!r}.")

    for each in assignments:
        for module in (each.module, *each.importers):
            patching.when_imported(module, functools.partial(assign, each))


@functools.lru_cache(maxsize=4096)
def _stores(source: str) -> list[tuple[str, tuple[Access | None, ...]]]:
    """Each has a variable, and the way from there. None ends a way whose next key the text does not show."""
    changed: list[tuple[ast.expr, list[Access | None]]] = []
    with contextlib.suppress(*_UNPARSED):
        for node in cells.run_at_once(source):
            match node:
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                    changed.append((node, []))
                case ast.Call(ast.Name("setattr"), [owner, *_]):
                    changed.append((owner, [None]))
                case ast.Call(ast.Attribute(owner, method)) if method in _CHANGING:
                    changed.append((owner, [None]))
    found = []
    for part, path in changed:
        while isinstance(part, (ast.Attribute, ast.Subscript)):
            if isinstance(part, ast.Attribute):
                path = [Access(part.attr), *path]
            else:
                path = [Access(part.slice.value, True), *path] if isinstance(part.slice, ast.Constant) else [None]
            part = part.value
        found += [(part.id, tuple(path))] if isinstance(part, ast.Name) else []
    return found


@functools.lru_cache(maxsize=4096)
def _spelled(source: str) -> set[object]:
    """Its constants and keywords."""
    with contextlib.suppress(*_UNPARSED):
        nodes = [node for node in cells.run_at_once(source) if isinstance(node, (ast.Constant, ast.keyword))]
        return {node.value if isinstance(node, ast.Constant) else node.arg for node in nodes}
    return set()


def _users_modules() -> dict[str, ModuleType]:
    files = {name: vars(each).get("__file__") for name, each in list(sys.modules.items()) if type(each) is ModuleType}
    own = (name for name, file in files.items() if isinstance(file, str) and sources.is_users(file))
    return {name: sys.modules[name] for name in own if name not in sources.MAIN_MODULES}


def _holders(variable: object, modules: dict[str, ModuleType]) -> list[tuple[str, tuple[Access, ...]]]:
    """After `from settings import Config`, the notebook's variable is one of that module's."""
    if type(variable) is ModuleType:  # a folder with no __init__.py has no file
        is_own = any(f"{name}.".startswith(f"{variable.__name__}.") for name in modules)
        return [(variable.__name__, ())] if is_own else []
    held = ((name, key, value) for name, module in modules.items() for key, value in list(vars(module).items()))
    return [(name, (Access(key),)) for name, key, value in held if value is variable]


def _resolved(
    module: str, path: Sequence[Access | None], modules: dict[str, ModuleType], spelled: set[object]
) -> Iterator[Assignment]:
    *way, last = path
    owner, within = sys.modules[module], list[Access]()
    for access in filter(None, way):
        owner, within = access.of(owner), [*within, access]
        if type(owner) is ModuleType:
            module, within = owner.__name__, []
    for access in ([last] if last else _parts(owner, spelled)) if module in modules else ():
        value = access.of(owner)
        importers = (
            [] if within else [name for name, each in modules.items() if vars(each).get(access.key, modules) is value]
        )
        yield Assignment(module, (*within, access), value, tuple(name for name in importers if name != module))


def _parts(owner: Any, spelled: set[object]) -> list[Access]:
    """Only keys that some cell spells. Another may be one that each rank works out for itself, as its device."""
    if isinstance(owner, list):
        return [Access(slice(None), True)]
    is_mapping = isinstance(owner, Mapping)
    return [Access(key, is_mapping) for key in (owner if is_mapping else vars(owner)) if key in spelled]
