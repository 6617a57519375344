"""Tries patches until the object goes through, or nothing is left to try. Only what has been proven is offered."""

import contextlib
import functools
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from ddp_notebook._check.child import isolation
from ddp_notebook._check.mending import cell, module, proof
from ddp_notebook._check.mending.harm import Harm
from ddp_notebook._check.mending.module import Module
from ddp_notebook._check.mending.patch import CellPatch, Workspace
from ddp_notebook._check.mending.proof import CheckedObject, Problem, ProofResult
from ddp_notebook._check.transports import importability
from ddp_notebook._check.transports.base import Transport
from ddp_notebook._code import sources
from ddp_notebook._results.report import Mending

_MODULE = "notebook_definitions"
_MOST_ROUNDS = 20
_MOST_TOLD = 10
_NO_REMEDY = "No change is known that keeps it working. See its finding."


@dataclass(eq=False)
class _Task:
    problem: Problem
    round: int  # in which it was first seen
    tried: int = 0
    failure: str = ""

    @property
    def patch(self) -> CellPatch | None:
        return self.problem.patches[self.tried] if self.tried < len(self.problem.patches) else None

    def covers(self, path: str) -> bool:
        start = path.find(self.problem.path)
        return start >= 0 and not path[start + len(self.problem.path) :][:1].isalnum()


def mend(
    obj: object,
    name: str,
    transports: Sequence[type[Transport]],
    timeout: float,
    say: Callable[[str], None],
    holds_secret: Callable[[Mapping[str, object], str], bool],
) -> Mending:
    """Each round has `timeout`, as the check had."""
    shell = sources.shell()
    names = shell.user_ns if shell else vars(sys.modules["__main__"])
    judge = functools.cache(functools.partial(holds_secret, names))
    workspace = Workspace(names, tuple(transports), os.getcwd(), judge, _has_forks())
    search = _Search(CheckedObject(obj, _name_in(names, obj, name), workspace), timeout)
    try:
        for number in range(_MOST_ROUNDS):
            say(f"round {number + 1}")
            if result := search.go_round(number):
                return result
    except isolation.NoFork:
        return Mending(notes=("A cell is proven in a forked process, and fork is unavailable here.",))
    except isolation.NoAnswer as reason:
        return Mending(notes=(f"No cell could be proven. {reason}",))
    return Mending(notes=(f"No cell was proven in {_MOST_ROUNDS} rounds. Mend the first findings, and check again.",))


def _has_forks() -> bool:
    this = psutil.Process()
    for child in this.children():
        with contextlib.suppress(psutil.Error):
            if child.cmdline() == this.cmdline():
                return True
    return False


def _name_in(names: dict[str, Any], obj: object, name: str) -> str:
    """`check(trainer)` calls it `obj`, and a cell has to call it what the notebook does."""
    if not name.isidentifier() or names.get(name) is obj:
        return name
    return next((key for key, value in names.items() if value is obj and not key.startswith("_")), name)


def _free_module(workspace: Workspace) -> str:
    files = {name.partition(".")[0] for name in os.listdir(workspace.folder)}
    taken = {*files, *sys.modules, *workspace.names}
    while importlib.util.find_spec(name := module.free(_MODULE, taken)):
        taken.add(name)
    return name


class _Search:
    def __init__(self, subject: CheckedObject, timeout: float) -> None:
        self.subject, self.timeout, self.workspace = subject, timeout, subject.workspace
        self.module = Module(_free_module(self.workspace))
        self.tasks: dict[tuple[str, str], _Task] = {}
        folder = self.workspace.folder
        self.is_on_path = folder in importability.inherited_path() and folder in map(os.path.abspath, sys.path)

    def go_round(self, number: int) -> Mending | None:
        active = [task for task in self.tasks.values() if task.patch]
        patches = [task.patch for task in active if task.patch]
        written = cell.write(patches, self.module, self.workspace, is_on_path=self.is_on_path)
        outcome = self._attempt(written.text if patches else "")
        if outcome.error:
            authors = written.authors[outcome.line - 1] if 0 < outcome.line <= len(written.authors) else []
            for task in [active[each] for each in authors] or active:
                self._advance(task, f"The change that was tried raised {outcome.error}")
            return None
        if outcome.harms:
            reasons = {task: harm.reason for harm in outcome.harms for task in _authors(harm, active)}
            for task, reason in reasons.items():
                self._advance(task, f"A change was tried and dropped: {reason}.")
            return None
        changed = [self._take(problem, number, active) for problem in outcome.problems]
        if any(changed):
            return None
        return self._result(written.text if patches else "", patches, outcome.problems)

    def _attempt(self, text: str) -> ProofResult:
        deadline = time.monotonic() + self.timeout
        problems: dict[str, tuple[type[Transport], list[Problem]]] = {}
        for transport in self.workspace.transports:
            kernel_state = transport.prepare(self.subject.obj)
            work = functools.partial(proof.attempt, self.subject, text, self.module, transport, kernel_state)
            outcome = isolation.run(work, deadline - time.monotonic(), lambda steps: None)
            if outcome.error or outcome.harms:
                return outcome
            self.module = outcome.module
            for problem in outcome.problems:
                # Transports fail on one object in different ways, and one patch at a time is tried on it.
                problems.setdefault(problem.path, (transport, []))
                if problems[problem.path][0] is transport:
                    problems[problem.path][1].append(problem)
        return ProofResult([problem for _, listed in problems.values() for problem in listed], self.module)

    def _take(self, problem: Problem, number: int, active: list[_Task]) -> bool:
        """Returns whether the next cell will differ because of it."""
        task = self.tasks.get((problem.kind, problem.path))
        if task and task in active:
            self._advance(task, "The change that was tried did not get it through.")
            return True
        if task and task.round == 0:
            return False
        earlier = [each for each in active if each.covers(problem.path) and self.tasks.get(_key(each)) is each]
        cause = max(earlier, key=lambda each: (len(each.problem.path), each.round), default=None)
        is_stuck = task is not None or not problem.patches
        is_same = cause and cause.problem.path == problem.path and cause.patch and not cause.patch.is_first_step
        if cause and (is_stuck or is_same):
            active.remove(cause)
            self._advance(cause, problem.obstacle or (task and task.failure) or f"Then {problem.path} cannot be sent.")
            return True
        if task is None:
            self.tasks[problem.kind, problem.path] = _Task(problem, number)
        return task is None and bool(problem.patches)

    def _advance(self, task: _Task, failure: str) -> None:
        task.tried, task.failure = task.tried + 1, failure
        for key, later in list(self.tasks.items()):
            if later.round > task.round and task.covers(later.problem.path):  # it was seen with that patch in place
                del self.tasks[key]

    def _result(self, text: str, patches: list[CellPatch], problems: list[Problem]) -> Mending:
        reasons = {}
        for problem in problems:
            task = self.tasks.get((problem.kind, problem.path))
            reasons[problem.path] = problem.obstacle or (task and task.failure) or _NO_REMEDY
        left = tuple(reasons.items())
        if text and left:
            told = [cell.comment(f"This leaves {path}. {reason}") for path, reason in left[:_MOST_TOLD]]
            more = [f"# It leaves {len(left) - _MOST_TOLD:,} more."] * (len(left) > _MOST_TOLD)
            text = "\n".join([text, *told, *more, ""])
        caveats = list(dict.fromkeys(patch.caveat for patch in patches if patch.caveat))
        name = self.subject.name
        if text and name.isidentifier() and self.workspace.names.get(name) is not self.subject.obj:
            text = f"# No variable of the notebook is {name}. Run this where it is the object that was checked.\n{text}"
        if any(patch.needs for patch in patches):
            caveats.insert(0, f"It writes {self.module.name}.py, which other processes import.")
        return Mending(text, left, tuple(caveats[:_MOST_TOLD]))


def _authors(harm: Harm, active: list[_Task]) -> list[_Task]:
    """The tasks for the harmed object, or else for the nearest that holds it."""
    for key in harm.objects:
        if found := [task for task in active if key in task.problem.objects]:
            return found
    return active


def _key(task: _Task) -> tuple[str, str]:
    return task.problem.kind, task.problem.path
