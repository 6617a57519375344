"""Runs each transport in isolation, and joins their verdicts into one report."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

from ddp_notebook._check import verdict
from ddp_notebook._check.child import isolation
from ddp_notebook._check.child.watch import Watch
from ddp_notebook._check.transports import base
from ddp_notebook._code.syntax import as_operand
from ddp_notebook._environment.versions import versions
from ddp_notebook._findings import Finding
from ddp_notebook._results.report import Report, Tree

# Transports may fail on one object in different ways. For these kinds, one change mends them all.
_ONE_REMEDY = frozenset(
    {"unpicklable", "load-failure", "malformed", "reduce-cycle", "failing-hook", "misnamed", "local-definition"}
)
_IN_PROCESS = (
    "Fork is unavailable ({}), so the check ran in this process. It could not test loading, and could not contain a "
    "crash, a hang or a write to a file."
)


def report(
    obj: object, name: str, transports: Sequence[type[base.Transport]], timeout: float, say: Callable[[str], None]
) -> Report:
    deadline = time.monotonic() + timeout
    verdicts = []
    for done, transport in enumerate(transports):
        seconds = (deadline - time.monotonic()) / (len(transports) - done)
        verdicts.append(_run(obj, as_operand(name), transport, seconds, say))
    findings, trees = _join(verdicts)
    notes = dict.fromkeys(note for each in verdicts for note in each.notes)
    return Report(name, findings, trees, tuple(notes), versions())


def _run(
    obj: object, name: str, transport: type[base.Transport], seconds: float, say: Callable[[str], None]
) -> verdict.TransportResult:
    say(transport.name)
    start = time.monotonic()
    work = functools.partial(verdict.reach, obj, name, transport, transport.prepare(obj))
    seconds = max(seconds - (time.monotonic() - start), seconds / 2)
    try:
        return isolation.run(work, seconds, lambda steps: say(f"{transport.name}, {steps:,} steps"))
    except isolation.NoAnswer as reason:
        return verdict.undecided(obj, name, transport, str(reason))
    except isolation.NoFork as reason:
        note = _IN_PROCESS.format(reason)
    result = work(Watch(seconds, {}, isolated=False))
    return result._replace(notes=[note, *result.notes])


def _join(verdicts: list[verdict.TransportResult]) -> tuple[tuple[Finding, ...], tuple[Tree, ...]]:
    """One thing to change is one finding, however many transports meet it, and by whichever path."""
    joined: list[Finding] = []
    known: dict[tuple[str, str, object], int] = {}
    numberings = []
    for each in verdicts:
        numbers = []
        for finding, culprits in zip(each.findings, each.culprits, strict=True):
            family = "" if finding.kind in _ONE_REMEDY else finding.kind
            keys = [(family, finding.severity, name) for name in (*finding.paths, *culprits)]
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
    added = [error for error in later.errors if earlier.kind != later.kind and error not in earlier.errors]
    return dataclasses.replace(
        earlier,
        message=earlier.message + "".join(f"\nUnder {later.transports[0]} it fails with {error}" for error in added),
        paths=tuple(dict.fromkeys(earlier.paths + later.paths)),
        transports=earlier.transports + later.transports,
        errors=(*earlier.errors, *added),
    )


def _renumber(tree: Tree, numbers: list[int]) -> Tree:
    nodes = (n if n.finding is None else dataclasses.replace(n, finding=numbers[n.finding]) for n in tree.nodes)
    return Tree(tree.transport, tuple(nodes))
