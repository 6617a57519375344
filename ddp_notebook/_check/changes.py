"""What broke and what was mended between two reports."""

from ddp_notebook._findings import Finding
from ddp_notebook._results.report import Changes, Report


def between(before: Report, now: Report, since: str) -> Changes:
    """Only transports that both reports checked are compared. The roots may have different names."""
    shared = {tree.transport for tree in before.trees} & {tree.transport for tree in now.trees}
    packages = dict.fromkeys([*before.versions, *now.versions])
    versions = [(name, before.versions.get(name, ""), now.versions.get(name, "")) for name in packages]
    return Changes(
        since,
        broke=_only_in(now, before, shared),
        mended=_only_in(before, now, shared - _unfinished(now)),
        versions=tuple(row for row in versions if row[1] != row[2]),
    )


def _only_in(report: Report, other: Report, transports: set[str]) -> tuple[Finding, ...]:
    theirs = {key for finding in other.findings for transport in transports for key in _keys(other, finding, transport)}
    return tuple(
        finding
        for finding in report.findings
        if any(theirs.isdisjoint(_keys(report, finding, transport)) for transport in transports & {*finding.transports})
    )


def _keys(report: Report, finding: Finding, transport: str) -> set[tuple[str, ...]]:
    if transport not in finding.transports:
        return set()
    return {(transport, finding.severity, *_without_root(report, path)) for path in finding.paths}


def _without_root(report: Report, path: str) -> tuple[str, str]:
    root = report.trees[0].nodes[0].path
    start = 0
    while not path.startswith(root, start) or path[start + len(root) : start + len(root) + 1].isidentifier():
        start = path.find("(", start) + 1  # past a wrapper such as `list(`
        if not start:
            return path, ""
    return path[:start], path[start + len(root) :]


def _unfinished(report: Report) -> set[str]:
    """Transports whose check was cut short, so that a culprit's absence proves nothing."""
    return {tree.transport for tree in report.trees if tree.nodes[0].status == "undecided"}
