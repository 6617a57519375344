"""Finds the collectives, saves and loads in the user's code, and tells those that ran from those that did not.

No tracer is needed: each of them that runs is on the stack at a collective or at a file's opening.
"""

import ast
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ddp_notebook._code import frames, sources, syntax
from ddp_notebook._code.frames import Place
from ddp_notebook._diagnose.state.life import Covered
from ddp_notebook._findings import Location
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import calls
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.files import files
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

# These names count on any object, since a method's class cannot be read from the source.
_SAVES = {"save_checkpoint", "save_model", "save_pretrained", "save_state"}
_OTHERS = {"load_checkpoint", "load_state", "load_state_dict", "wait_for_everyone", "gather_for_metrics"}
_OTHERS |= {"all_gather", "all_reduce", "barrier"}
# These count only where they are known to be a library's for training.
_KNOWN_SAVES = {"save", "async_save", "save_file"}
_KNOWN_OTHERS = re.compile(
    r"load(_file)?|\w*barrier|batch_isend_irecv|i?(send|recv)(_object_list)?"
    r"|(all_)?(broadcast|gather|reduce|reduce_scatter|scatter|to_all)(_(object|into|single|tensor|list)\w*)?"
)
_LIBRARIES = ("torch.distributed", "torch.serialization", "safetensors", "accelerate", "lightning", "deepspeed")
_HINT = re.compile(r"save|load|barrier|gather|reduce|broadcast|scatter|all_to_all|send|recv|wait_for_everyone")
_CALL = re.compile(
    rf"(torch|dcp)\.(save|load)\(|dist\.\w+\(|torch\.distributed|safetensors|\.({'|'.join(sorted(_SAVES | _OTHERS))})\("
)
_IS_TRAINING = re.compile("torch|accelerate|lightning|transformers")
_MOST_CHARACTERS = 200_000  # of files in which nothing was seen to run
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Spot(NamedTuple):
    location: Location
    is_a_save: bool
    has_run: bool


class Coverage(Listener):
    name = "coverage"

    def __init__(self) -> None:
        self._seen: set[Place] = set()
        self._namespaces: dict[str, Mapping[str, Any]] = {}

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), collectives]  # whose sites are lines that ran

    def has_skipped_a_save(self, stack: Collection[Location]) -> bool:
        """Those that come later in the functions on the `stack` were not skipped, but have yet to run."""
        missed = (spot.location for spot in self._spots() if spot.is_a_save and not spot.has_run)
        return any(
            not any((at.file, at.function) == (save.file, save.function) and at.line <= save.line for at in stack)
            for save in missed
        )

    @files.opening.hear
    def _on_open(self, path: object, *_: object) -> None:
        if not str(path).endswith((".py", ".pyc")):
            self._note_the_stack()

    @calls.saved.hear
    @calls.loading.hear
    @calls.replacing.hear
    @steps.counted.hear
    def _note_the_stack(self, *_: object) -> None:
        for frame in filter(frames.runs_users_code, frames.callers()):
            self._seen.add(frames.place(frame))
            self._namespaces[frame.f_code.co_filename] = frame.f_globals

    @run.ended.hear
    def _report(self, failed: bool) -> None:
        if steps.count and steps.limit:
            spots = self._spots()
            outbox.post(Covered(*(tuple(s.location for s in spots if s.has_run is ran) for ran in (True, False))))

    def _spots(self) -> list[Spot]:
        return _find(self._seen | threads.places_seen(), self._namespaces)


def _find(seen: Collection[Place], namespaces: Mapping[str, Mapping[str, Any]]) -> list[Spot]:
    """`seen` are lines that have run, and `namespaces` the globals of some of their files."""
    modules = {file: vars(each) for each in list(sys.modules.values()) if (file := _users_file(each))}
    lines = {(file, line) for file, line, _ in seen}
    among = _worth_reading({file for file, _ in lines}, [*sources.adopted(), *modules])
    namespaces = {**modules, **namespaces}
    spots = []
    for file, function, node in _reachable(among, seen):
        if isinstance(node, ast.Call) and (sort := _sort(node.func, file, namespaces)):
            has_run = any((file, line) in lines for line in range(node.lineno, (node.end_lineno or 0) + 1))
            spots.append(Spot(sources.locate(file, node.lineno, function), sort == "save", has_run))
    return spots


def _worth_reading(running: set[str], others: list[str]) -> set[str]:
    """Parsing a whole checkout would take longer than the smoke test."""
    texts = {file: "".join(linecache.getlines(file)) for file in (*running, *others)}
    chosen = {file for file in running if sources.cell_name(file) or _IS_TRAINING.search(texts[file])}
    room = _MOST_CHARACTERS
    for file in others:
        if file not in chosen and len(texts[file]) <= room and _CALL.search(texts[file]):
            chosen.add(file)
            room -= len(texts[file])
    return chosen


def _users_file(module: object) -> str:
    file = getattr(module, "__dict__", {}).get("__file__") if type(module) is type(sys) else None
    return file if isinstance(file, str) and file.endswith(".py") and frames.is_users(file) else ""


def _reachable(among: set[str], seen: Collection[Place]) -> Iterator[tuple[str, str, ast.AST]]:
    """From the code that has run, all that it names. A class brings its methods, which a framework may call."""
    waiting: list[tuple[str, str, ast.AST]] = []
    defined: dict[str, list[tuple[str, str, ast.AST]]] = {}
    running = {(file, function) for file, _, function in seen}
    for file in among:
        tree = syntax.parse(file)
        waiting += [(file, "<module>", tree)] * ((file, "<module>") in running)
        for each in (node for node in ast.walk(tree) if isinstance(node, _Definition)):
            into = waiting if (file, each.name) in running else defined.setdefault(each.name, [])
            into.append((file, each.name, each))
    done = set()
    while waiting:
        file, function, node = entry = waiting.pop()
        if id(node) in done:
            continue
        done.add(id(node))
        yield entry
        if isinstance(node, (ast.Name, ast.Attribute)):
            waiting += defined.pop(node.id if isinstance(node, ast.Name) else node.attr, [])
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, _Definition):
                waiting.append((file, function, child))
            elif isinstance(node, ast.ClassDef):
                waiting.append((file, child.name, child))


def _sort(callee: ast.expr, file: str, namespaces: Mapping[str, Mapping[str, Any]]) -> str:
    name = callee.attr if isinstance(callee, ast.Attribute) else callee.id if isinstance(callee, ast.Name) else ""
    if not _HINT.search(name):
        return ""
    found = _resolve(callee, file, namespaces)
    is_known = str(getattr(found, "__module__", "")).startswith(_LIBRARIES) and inspect.isfunction(found)
    if not is_known and (isinstance(callee, ast.Name) or _is_users(found)):  # what it calls is listed in its place
        return ""
    if name in _SAVES or (is_known and name in _KNOWN_SAVES):
        return "save"
    return "other" if name in _OTHERS or (is_known and _KNOWN_OTHERS.fullmatch(name)) else ""


def _is_users(function: object) -> bool:
    return inspect.isfunction(function) and frames.is_users(function.__code__.co_filename)


def _resolve(node: ast.expr, file: str, namespaces: Mapping[str, Mapping[str, Any]]) -> object:
    """None if it is not known. None of the user's code runs."""
    if isinstance(node, ast.Attribute):
        owner = _resolve(node.value, file, namespaces)
        return None if owner is None else inspect.getattr_static(owner, node.attr, None)
    if not isinstance(node, ast.Name):
        return None
    if (imported := _imports(file).get(node.id)) is not None:
        module, _, name = imported.rpartition(".")
        return sys.modules.get(imported) or inspect.getattr_static(sys.modules.get(module), name, None)
    # Cells share their globals.
    homes = [namespaces[file]] if file in namespaces else namespaces.values() if sources.cell_name(file) else ()
    return next((home[node.id] for home in homes if node.id in home), None)


@functools.cache
def _imports(file: str) -> dict[str, str]:
    names: dict[str, str] = {}
    for node in ast.walk(syntax.parse(file)):
        if isinstance(node, ast.Import):
            names |= {each.asname or each.name: each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    return names
