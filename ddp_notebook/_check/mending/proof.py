"""In the check's child: runs a cell, sees what it did to the object, sends that again, and proposes what to do next."""

import contextlib
import linecache
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame import causes, culprits, grouping
from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.blame.graph import Graph
from ddp_notebook._check.child.watch import Watch
from ddp_notebook._check.mending import remedies
from ddp_notebook._check.mending.harm import Harm, ObjectSnapshot
from ddp_notebook._check.mending.module import Module
from ddp_notebook._check.mending.patch import CellPatch, PatchDraft, Workspace
from ddp_notebook._check.survey import Survey, describe
from ddp_notebook._check.transports.base import Transport
from ddp_notebook._code import sources
from ddp_notebook._code.syntax import as_operand

_FILE = "<fix cell>"
_MOST_CULPRITS = 3000  # in one round
_ALIVE: list[Any] = []  # until the child exits: freeing what the cell replaced would run its __del__


class Problem(NamedTuple):
    kind: str
    path: str
    patches: list[CellPatch]
    obstacle: str  # why a remedy does not apply
    objects: tuple[int, ...] = ()  # by id, which is the same in each of the check's children


class ProofResult(NamedTuple):
    problems: list[Problem]
    module: Module
    error: str = ""  # that the cell raised
    line: int = 0
    harms: tuple[Harm, ...] = ()


class CheckedObject(NamedTuple):
    obj: object
    name: str
    workspace: Workspace


def attempt(
    subject: CheckedObject, cell: str, shared: Module, transport: type[Transport], kernel_state: Any, watch: Watch
) -> ProofResult:
    obj, name, workspace = subject
    if name.isidentifier():
        workspace.names[name] = obj
    if cell:
        before = ObjectSnapshot(obj, workspace) if transport is workspace.transports[0] else None
        _ALIVE.append(before)
        try:
            _run(cell, workspace)
            obj = eval(name, workspace.names)
        except Exception as error:
            lines = [
                line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == _FILE
            ]
            return ProofResult([], shared, describe(error), lines[0] if lines else 0)
        if before and (harms := before.harms(obj)):
            return ProofResult([], shared, harms=harms)
    survey = Survey(obj, watch)
    _ALIVE.append(survey)
    transport(survey).run(kernel_state)
    graph = Graph(survey, as_operand(name))
    found = [*culprits.culprits(graph), *(each for group in grouping.exceeded_limits(graph) for each in group)]
    found = [each for each in found if _stands_in_the_way(each.kind)]
    problems: dict[object, Problem] = {}
    for culprit in found[:_MOST_CULPRITS]:
        is_shared = (
            culprit.kind in ("cell-definition", "main-guard", "not-importable") or culprit.source is not culprit.target
        )
        key = culprit.kind, culprit.source if is_shared and culprit.kind != "redefined" else culprit.target
        if key not in problems:
            problems[key], shared = _propose(culprit, workspace, graph, shared)
    faults = [*survey.overall, *([] if found else (visit.fault for visit in survey.visits.values() if visit.fault))]
    unplaced = [Problem(fault.cause, graph.root.path, [], "") for fault in faults if _stands_in_the_way(fault.cause)]
    return ProofResult([*problems.values(), *unplaced[:1]], shared)


def _stands_in_the_way(kind: str) -> bool:
    return kind in causes.UNDECIDED or kind not in causes.WARNINGS


def _propose(culprit: Culprit, workspace: Workspace, graph: Graph, shared: Module) -> tuple[Problem, Module]:
    patches, obstacle = [], ""
    for remedy in remedies.BY_KIND.get(culprit.kind, ()):
        draft = PatchDraft(workspace, graph, shared.copy())
        try:
            remedy(draft, culprit)
            _refuse_secrets(draft)
        except Cannot as reason:
            obstacle = obstacle or str(reason)
        except Exception:  # a remedy asks live objects, and any of them may raise
            continue
        else:
            patches.append(draft.patch)
            shared = draft.module
    objects = id(culprit.source.obj), id(culprit.target.obj)
    return Problem(culprit.kind, culprit.target.path, patches, obstacle, objects), shared


def _refuse_secrets(draft: PatchDraft) -> None:
    """The module is the one file that a cell writes, and it stays in the user's project."""
    for name, entry in draft.module.select(draft.patch.needs).items():
        if entry.kind in ("value", "definition") and draft.workspace.holds_secret(entry.text):
            raise Cannot(f"{name} holds what looks like a secret, which must not go into a file. Use os.environ.")


def _run(cell: str, workspace: Workspace) -> None:
    shell = sources.shell()
    text = shell.transform_cell(cell) if shell else cell
    linecache.cache[_FILE] = (len(text), None, text.splitlines(keepends=True), _FILE)
    _ALIVE.append(dict(workspace.names))
    with _in_scratch(workspace.folder):
        exec(compile(text, _FILE, "exec", dont_inherit=True), workspace.names)


@contextlib.contextmanager
def _in_scratch(folder: str) -> Iterator[None]:
    """Files that the cell writes land in a folder that stands for the working one, and can be imported from there."""
    scratch = tempfile.mkdtemp()
    for name in os.listdir(folder):
        with contextlib.suppress(OSError):
            os.symlink(os.path.join(folder, name), os.path.join(scratch, name))
    os.chdir(scratch)
    sys.path.append(scratch)
    sys.dont_write_bytecode = True
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), scratch]))
    try:
        yield
    finally:
        os.chdir(folder)
