"""What the kept code needs beside itself: the user's modules, packages, and data files."""

import ast
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddp_notebook._code import sources
from ddp_notebook._environment.facts import installed
from ddp_notebook._frameworks import FRAMEWORKS

# Packages that these use when they are there, without depending on them.
_COMPANIONS = {"torch": ("numpy",)} | {module: each.companions for each in FRAMEWORKS for module in each.packages}
_LONGEST_PATH = 1_000
_ENCODING_LINE = re.compile(r"\s*#.*coding[:=]")


@dataclass(frozen=True)
class Surroundings:
    modules: Mapping[str, str]  # the text of each of the user's modules, by its path from the notebook
    pins: Mapping[str, str]
    data_files: tuple[str, ...]


def of(code: Iterable[str], search_first: Sequence[str] = ()) -> Surroundings:
    modules: dict[str, str] = {}
    packages, strings = {"torch"}, list[str]()
    waiting = [(text, "") for text in code]
    while waiting:
        text, package = waiting.pop()
        nodes = _nodes(text)
        strings += [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        for name in _imports(nodes, package):
            packages.add(name.partition(".")[0])
            if (file := _users_file(name, search_first)) is not None:
                is_package = file.name == "__init__.py"
                path = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
                if path not in modules:
                    modules[path] = read(file)
                    waiting.append((modules[path], name if is_package else name.rpartition(".")[0]))
    local = {path.partition("/")[0].removesuffix(".py") for path in modules}
    data = dict.fromkeys(text for text in strings if _is_data(text, search_first))
    return Surroundings(dict(sorted(modules.items())), _pins(packages - local), tuple(data))


def read(file: Path) -> str:
    """As Python reads it. The copy is written in UTF-8, so a line that names an encoding is blanked."""
    with tokenize.open(file) as source:
        *first, rest = [source.readline(), source.readline(), source.read()]
    return "".join("#\n" if _ENCODING_LINE.match(line) else line for line in first) + rest


def _nodes(text: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):  # that may be the very failure
        return []


def _imports(nodes: Iterable[ast.AST], package: str) -> Iterator[str]:
    """Every module that may be imported, parents included."""
    for node in nodes:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package and package.split(".")):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _users_file(name: str, search_first: Sequence[str]) -> Path | None:
    """Nothing is imported to find it. A module that only the ranks import is not in `sys.modules`."""
    top, *below = name.split(".")
    if top in ("__main__", "ddp_notebook") or top in sys.builtin_module_names:
        return None
    spec = importlib.machinery.PathFinder.find_spec(top, list(search_first)) if search_first else None
    spec = spec or getattr(sys.modules.get(top), "__spec__", None) or importlib.machinery.PathFinder.find_spec(top)
    if spec is None:
        return None
    candidates = [] if below else [Path(spec.origin or "")]
    for folder in spec.submodule_search_locations or ():
        stem = Path(folder, *below)
        candidates += [stem / "__init__.py", *([stem.with_suffix(".py")] if below else [])]
    return next((f for f in candidates if f.suffix == ".py" and f.is_file() and sources.is_users(str(f))), None)


def _pins(packages: set[str]) -> dict[str, str]:
    """A local label such as `+cpu` is left off, since no index but its maker's has it."""
    packages = packages.union(*(_COMPANIONS.get(package, ()) for package in packages))
    providers = _providers(tuple(sys.path), tuple(sorted(packages)))
    names = {name for package in packages - {"ddp_notebook"} for name in providers.get(package, ())}
    return {name: version.partition("+")[0] for name in sorted(names, key=str.lower) if (version := installed(name))}


def _is_data(text: str, folders: Sequence[str]) -> bool:
    if not text.strip("./~ ") or len(text) > _LONGEST_PATH or text.startswith(("/dev/", "/proc/")):
        return False
    return any(os.path.exists(os.path.join(folder, os.path.expanduser(text))) for folder in ("", *folders))


@functools.lru_cache(maxsize=1)
def _providers(*key: object) -> Mapping[str, list[str]]:
    """It reads every installed package's files, so it is kept for as long as the question stays the same."""
    return importlib.metadata.packages_distributions()
