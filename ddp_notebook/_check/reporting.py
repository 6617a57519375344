"""Runs each transport in isolation, and joins their verdicts into one report."""

import ast
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

from ddp_notebook._check import verdict
from ddp_notebook._check.child import isolation
from ddp_notebook._check.child.watch import Watch
from ddp_notebook._check.transports import base, checkpoint, cloud, deepcopy, fork, pickling, spawn, yaml_dump
from ddp_notebook._environment.versions import versions
from ddp_notebook._findings import FAILS_WITH, Finding, errors_in
from ddp_notebook._results.report import Report, Tree

_KINDS: dict[str, type[base.Transport]] = {
    "spawn": spawn.Spawn,
    "pickle": pickling.Pickle,
    "cloudpickle": cloud.Cloudpickle,
    "deepcopy": deepcopy.Deepcopy,
    "yaml": yaml_dump.Yaml,
    "checkpoint": checkpoint.Checkpoint,
    "fork": fork.Fork,
}
# Transports may fail on one object in different ways. For these kinds, one change mends them all.
_ONE_REMEDY = frozenset(
    {"unpicklable", "load-failure", "malformed", "reduce-cycle", "failing-hook", "misnamed", "local-definition"}
)
_IN_PROCESS = (
    "Fork is unavailable, so the check ran in this process. It could not test loading, and could not contain a "
    "crash, a hang or a write to a file."
)


def report(
    obj: object, name: str, transports: Sequence[str], timeout: float, say: Callable[[str], None], for_trial: bool
) -> Report:
    kinds = _KINDS | {"cloudpickle": cloud.ForTrial} if for_trial else _KINDS
    deadline = time.monotonic() + timeout
    verdicts = []
    for done, transport in enumerate(transports):
        seconds = (deadline - time.monotonic()) / (len(transports) - done)
        verdicts.append(_run(obj, _as_operand(name), transport, kinds[transport], seconds, say))
    findings, trees = _join(verdicts)
    notes = dict.fromkeys(note for each in verdicts for note in each.notes)
    return Report(name, findings, trees, tuple(notes), versions())


def _run(
    obj: object, name: str, transport: str, kind: type[base.Transport], seconds: float, say: Callable[[str], None]
) -> verdict.Verdict:
    say(transport)
    start = time.monotonic()
    work = functools.partial(verdict.reach, obj, name, transport, kind, kind.prepare(obj))
    seconds = max(seconds - (time.monotonic() - start), seconds / 2)
    try:
        return isolation.run(work, seconds, lambda steps: say(f"{transport}, {steps:,} steps"))
    except isolation.NoAnswer as reason:
        return verdict.undecided(obj, name, transport, str(reason))
    except isolation.NoFork:
        pass
    result = work(Watch(seconds, {}, isolated=False))
    return result._replace(notes=[_IN_PROCESS, *result.notes])


def _as_operand(name: str) -> str:
    """`name` in a form that `.attribute` can follow."""
    try:
        node = ast.parse(name.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return name
    tight = isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.List, ast.Dict, ast.Set))
    return name if tight else f"({name})"


def _join(verdicts: list[verdict.Verdict]) -> tuple[tuple[Finding, ...], tuple[Tree, ...]]:
    """One thing to change is one finding, however many transports meet it."""
    joined: list[Finding] = []
    known: dict[tuple[str, str, str], int] = {}
    numberings = []
    for each in verdicts:
        numbers = []
        for finding in each.findings:
            family = "" if finding.kind in _ONE_REMEDY else finding.kind
            keys = [(family, finding.severity, path) for path in finding.paths]
            met = (known[key] for key in keys if key in known)
            number = next((n for n in met if each.tree.transport not in joined[n].transports), len(joined))
            joined[number : number + 1] = [_merge(joined[number], finding) if joined[number:] else finding]
            known.update(dict.fromkeys(keys, number))
            numbers.append(number)
        numberings.append(numbers)
    order = sorted(range(len(joined)), key=lambda number: joined[number].severity != "error")
    final = {number: position for position, number in enumerate(order)}
    trees = (
        _renumber(each.tree, [final[n] for n in numbers]) for each, numbers in zip(verdicts, numberings, strict=True)
    )
    return tuple(joined[number] for number in order), tuple(trees)


def _merge(earlier: Finding, later: Finding) -> Finding:
    message = earlier.message
    if earlier.kind != later.kind and (errors := errors_in([later])) and errors[-1] not in message:
        message += f"\nUnder {later.transports[0]} it{FAILS_WITH}{errors[-1]}"
    paths = tuple(dict.fromkeys(earlier.paths + later.paths))
    return dataclasses.replace(earlier, message=message, paths=paths, transports=earlier.transports + later.transports)


def _renumber(tree: Tree, numbers: list[int]) -> Tree:
    nodes = (n if n.finding is None else dataclasses.replace(n, finding=numbers[n.finding]) for n in tree.nodes)
    return Tree(tree.transport, tuple(nodes))
