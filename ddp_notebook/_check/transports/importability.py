"""Whether a new process would find a name that this one has. It imports none of the user's code."""

import ast
import functools
import importlib.machinery
import json
import os
import subprocess
import sys
import tokenize
from collections.abc import Iterable, Iterator

from ddp_notebook._check.objects import anatomy
from ddp_notebook._check.survey import SendFault
from ddp_notebook._code import sources
from ddp_notebook._internals import multiprocessing_state

_ASK_FINDERS = """
import importlib.util, json, sys
name, path = json.loads(sys.argv[1])
sys.path[:] = path or sys.path
spec = importlib.util.find_spec(name)
print(json.dumps(spec and [spec.origin, list(spec.submodule_search_locations or ())]))
"""
_BINDS_ANYTHING = frozenset({"*", "__getattr__", "locals", "vars"})

Found = tuple[str | None, list[str]]  # a module's file, and the folders of its submodules


def missing(module: str, name: str, *, inherits: bool) -> SendFault | None:
    """Why `module.name` would not load elsewhere. A spawned process `inherits` sys.path and the main script."""
    top = name.partition(".")[0]
    if module in sources.MAIN_MODULES:
        script = main_script() if inherits else None
        if script and _binds(script, top) is not False:
            return None
        error = f"AttributeError: Can't get attribute {name!r} on <module '__main__'>"
        return SendFault("main-guard" if script else "cell-definition", error, "load", name)
    file = _find(module, inherits)
    if isinstance(file, SendFault):
        return file
    loaded = anatomy.namespace(sys.modules.get(module)).get("__file__")
    if top and file and (file != loaded or sources.is_users(file)) and _binds(file, top) is False:
        error = f"AttributeError: Can't get attribute {name!r} on <module {module!r} from {file!r}>"
        return SendFault("not-importable", error, "load", module)
    return None


def is_doubtful(module: str, name: str) -> bool:
    """Whether the user's own source leaves open if importing it defines the name."""
    file = anatomy.namespace(sys.modules.get(module)).get("__file__")
    return isinstance(file, str) and sources.is_users(file) and _binds(file, name.partition(".")[0]) is None


def folder_of(module: str, file: str) -> str:
    """The entry of sys.path from which `file` is imported as `module`."""
    depth = module.count(".") + os.path.basename(file).startswith("__init__.")
    return os.path.abspath(os.path.join(os.path.dirname(file), *[os.pardir] * depth))


def inherited_path() -> list[str]:
    """The sys.path of a spawned process."""
    return [str(folder) or multiprocessing_state.first_folder() for folder in sys.path]


def has_main_guard(script: str) -> bool:
    return any(map(_is_main_guard, _parse(script).body))


def main_script() -> str | None:
    """The file that spawn runs again to rebuild `__main__`, by the rules of `multiprocessing.spawn`."""
    main = anatomy.namespace(sys.modules.get("__main__"))
    name, file = getattr(main.get("__spec__"), "name", None), main.get("__file__")
    if not isinstance(file, str) or not os.path.isfile(file) or (name or "").rpartition(".")[2] == "__main__":
        return None
    return None if os.path.splitext(os.path.basename(file))[0] == "ipython" else file


def _find(module: str, inherits: bool) -> str | SendFault | None:
    """The file that a new process would load, if it has one."""
    name, *rest = module.split(".")
    found = _find_top(name, inherits, tuple(inherited_path() if inherits else sys.path))
    for part in rest:
        if found is None:
            break
        name, parent_file = f"{name}.{part}", found[0]
        found = _search(name, found[1])
        # Importing a package may register submodules that have no file, as torch._C does.
        loaded = anatomy.namespace(sys.modules.get(name)).get("__file__")
        if found is None and parent_file and not (loaded and sources.is_users(loaded)):
            return None
    if found is None:
        return SendFault("not-importable", f"ModuleNotFoundError: No module named {name!r}", "load", module)
    return found[0]


def _search(name: str, folders: Iterable[str]) -> Found | None:
    # A dotted name would make a namespace package look its parent up in sys.modules.
    spec = importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], list(folders))
    return (spec.origin, list(spec.submodule_search_locations or ())) if spec else None


@functools.cache
def _find_top(name: str, inherits: bool, path: tuple[str, ...]) -> Found | None:
    if name in sys.builtin_module_names:
        return "built-in", []
    folders = list(path)
    if not inherits:
        installed = [folder for folder in path if folder and not sources.is_users(os.path.join(folder, "_.py"))]
        folders = ["", *os.environ.get("PYTHONPATH", "").split(os.pathsep), *installed]
    if _is_users_module(name):
        sys.path_importer_cache.clear()  # its file may be gone, or new
    if found := _search(name, folders):
        return found
    # Only a new interpreter can tell a finder that starts with Python, as editable installs do, from one added since.
    question = json.dumps([name, [str(folder) for folder in path] if inherits else None])
    reply = subprocess.run([sys.executable, "-c", _ASK_FINDERS, question], capture_output=True, text=True, check=False)
    answer = json.loads(reply.stdout.splitlines()[-1]) if reply.returncode == 0 else None
    return answer and (answer[0], answer[1])


def _is_users_module(name: str) -> bool:
    return sources.is_users(anatomy.namespace(sys.modules.get(name)).get("__file__") or "")


def _binds(file: str, name: str) -> bool | None:
    """Whether importing `file` defines `name`; None if its source cannot say."""
    sure, possible = _bound_on_import(file)
    return name in sure or (None if name in possible or (sure | possible) & _BINDS_ANYTHING else False)


@functools.cache
def _parse(file: str) -> ast.Module:
    try:
        with tokenize.open(file) as source:
            return ast.parse(source.read())
    except (OSError, SyntaxError, ValueError):
        return ast.parse("from unknown import *")


@functools.cache
def _bound_on_import(file: str) -> tuple[set[str], set[str]]:
    nodes = list(_run_on_import(_parse(file)))
    sure, possible = {name for node in nodes for name in _names_bound(node)}, set[str]()
    # A function that runs on import may bind more, and so may those that it calls.
    functions = {node.name: node for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Global):
            possible.update(node.names)
        elif isinstance(node, ast.Name) and node.id in functions:
            nodes += ast.walk(functions.pop(node.id))
        elif _reaches_globals(node):
            possible.add("*")
    return sure, possible


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _reaches_globals(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in ("modules", "f_globals")
    return isinstance(node, ast.Name) and node.id in ("globals", "exec")


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        children = list(node.decorator_list)
    elif isinstance(node, ast.If) and _is_main_guard(node):
        children = list(node.orelse)
    for child in children:
        yield from _run_on_import(child)


def _names_bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Store) or node.id in ("locals", "vars")):
        yield node.id
