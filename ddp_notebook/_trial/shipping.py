"""Packs a call for the ranks, or says by path what stands in the way."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from typing import BinaryIO

from ddp_notebook import _check, _frameworks
from ddp_notebook._findings import Finding
from ddp_notebook._payload import forked, mapped_file, outbound, reuse
from ddp_notebook._payload.targets import Call, Cell
from ddp_notebook._trial import writes

_SECONDS_FOR_CHECK = 60


@contextlib.contextmanager
def packed(
    call: Call, *, distributed: bool, on_rank: reuse.OnRank | None = None
) -> Iterator[outbound.Packed | list[Finding]]:
    """The payload's file, and any files that pickling hooks wrote for the ranks, last until the block ends."""
    with mapped_file.create() as file, writes.of_pickling_hooks() as guard_hooks:
        yield _pack(call, file, guard_hooks, distributed, on_rank)


def _pack(
    call: Call, file: BinaryIO, guard_hooks: outbound.GuardHooks, distributed: bool, on_rank: reuse.OnRank | None
) -> outbound.Packed | list[Finding]:
    def attempt(content: object, left_out: Collection[str] = ()) -> outbound.Packed | Finding | Exception:
        try:
            packed = outbound.pack(content, file, left_out, guard_hooks, distributed=distributed, on_rank=on_rank)
        except Exception as error:  # the user's reducers ran
            return error.with_traceback(None)
        return _built_here(packed.contents.launchers[0]) if packed.contents.launchers else packed

    packed, unsent = attempt(call), []
    if not isinstance(packed, outbound.Packed) and call.assignments:  # the code may do well without them
        unsent = [str(each) for each in call.assignments if not isinstance(attempt(each.value), outbound.Packed)]
        call = dataclasses.replace(
            call, assignments=tuple(each for each in call.assignments if str(each) not in unsent)
        )
        packed = attempt(call)
    if not isinstance(packed, outbound.Packed) and isinstance(cell := call.target, Cell):
        # What the cell sets itself is only sent in case a function reads it sooner.
        older = {name: value for name, value in cell.neighbour.__globals__.items() if name in cell.own}
        if stale := [name for name, value in older.items() if not isinstance(attempt(value, older), outbound.Packed)]:
            kept = {name: value for name, value in cell.variables.items() if name not in stale}
            call = dataclasses.replace(call, target=dataclasses.replace(cell, variables=kept))
            packed = attempt(call, stale)
    if isinstance(packed, Exception):
        return explain(call) or [_unexplained(packed)]
    if isinstance(packed, Finding):
        return [packed]
    notes = (
        f"What the notebook has set {each} to cannot be sent, so the ranks have the file's value." for each in unsent
    )
    return dataclasses.replace(packed, note=" ".join([*notes, packed.note]).strip())


def _built_here(launcher: str) -> Finding:
    message = (
        f"The {launcher} that the target uses was built in the notebook.\nIt has settled on one process, so each "
        "rank would train alone, and say nothing."
    )
    fix = f"Move the line that builds the {launcher} into the function that the ranks run."
    return Finding("unshippable", "error", message, fix)


def explain(call: Call, missing_module: str = "") -> list[Finding]:
    """The check's findings for each part of the call. Ranks get our sys.path, so they can import more than it knows."""
    findings: dict[object, Finding] = {}
    for name, part in call.parts():
        for finding in _check.check_shipment(part, name=name, timeout=_SECONDS_FOR_CHECK).findings:
            framework = _frameworks.of_trainer(type(part))
            if framework and any(map(framework.is_left_behind, finding.paths)):
                continue
            is_missing = missing_module and f"{finding.missing_module}.".startswith(f"{missing_module}.")
            if finding.severity == "error" and (finding.kind != "not-importable" or is_missing):
                findings[finding.paths] = dataclasses.replace(finding, transports=())
    return list(findings.values())


def _unexplained(error: Exception) -> Finding:
    said = str(error) if isinstance(error, forked.Failed) else f"{type(error).__name__}: {error}"
    return Finding(
        "unshippable",
        "error",
        f"The target cannot be sent to the ranks: {said}",
        "Build what cannot be pickled inside the function, so that each rank makes its own.",
    )
