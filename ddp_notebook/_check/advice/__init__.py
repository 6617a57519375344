"""Words a finding: what and where, why, the real error, and a fix with code to paste.

The verdict never depends on this package. Only here do particular types matter, to suit the fix.
"""

from ddp_notebook._check.advice import checkpoints, forking, hooks, names, resources, tensors, unfinished
from ddp_notebook._check.advice.case import Case, listing
from ddp_notebook._check.blame import causes
from ddp_notebook._check.objects import definitions
from ddp_notebook._findings import Finding

__all__ = ["Case", "finding"]

_ADVISERS = {
    kind: adviser
    for module in (checkpoints, forking, hooks, names, resources, tensors, unfinished)
    for kind, adviser in module.ADVISERS.items()
}


def finding(case: Case) -> Finding:
    kind = case.first.kind
    advice = _ADVISERS[kind](case)
    lines = [_heading(case), advice.why]
    has_error = bool(case.fault.error) and kind not in causes.UNDECIDED and kind != "crash"
    if has_error:
        lines.append(f"{'Loading' if case.fault.stage == 'load' else 'It'} fails with {case.fault.error}")
    if others := case.paths[1:]:
        lines.append(f"Also at {listing(others, 3)}.")
    return Finding(
        kind="undecided" if kind in causes.UNDECIDED else kind,
        severity="warning" if kind in causes.WARNINGS else "error",
        message="\n".join(lines),
        fix=advice.fix,
        paths=tuple(case.paths),
        locations=tuple(dict.fromkeys(place for place in (*advice.locations, case.fault.location) if place)),
        errors=(case.fault.error,) if has_error else (),
        missing_module=names.module_of(case) if kind == "not-importable" else "",
    )


def _heading(case: Case) -> str:
    kind = definitions.name_of(type(case.obj))
    if case.paths[0] == case.path:
        many = len(case.members) > len(case.paths)
        return f"{case.path}  ({kind}{f', one of {len(case.members):,}' if many else ''})"
    count = sum(culprit.target.parent is case.target.parent for culprit in case.members)
    return f"{case.paths[0]}  ({count:,} items of type {kind}, the first at {case.path})"
