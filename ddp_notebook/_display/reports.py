"""A check's report as blocks: the verdict, what to change, and what changed since an earlier report."""

from ddp_notebook._display.blocks import Block, Findings, Headline, Section, Table, Text
from ddp_notebook._display.wording import clip, listing
from ddp_notebook._findings import Finding, count
from ddp_notebook._results.report import Changes, Report

_MOST_ROWS = 50


def headline(report: Report) -> Headline:
    name, transports = clip(report.name, 80), [tree.transport for tree in report.trees]
    errors = [finding for finding in report.findings if finding.severity == "error" and finding.kind != "undecided"]
    undecided = [finding for finding in report.findings if finding.kind == "undecided"]
    warnings = len(report.findings) - len(errors) - len(undecided)
    counts = ", ".join(
        words
        for number, words in (
            (len(errors), f"{count(len(errors), 'thing')} to change"),
            (len(undecided), f"{len(undecided)} undecided"),
            (warnings, count(warnings, "warning")),
        )
        if number
    )

    def by(findings: list[Finding], conjunction: str) -> str:
        met = [each for each in transports if any(_meets(finding, each) for finding in findings)] or transports
        return f" by {listing(met, conjunction)}" if met else ""

    if errors:
        return Headline(f"{name} cannot be sent{by(errors, 'or')}: {counts}", "bad")
    if undecided:
        return Headline(f"Cannot tell whether {name} can be sent{by(undecided, 'or')}: {counts}", "warn")
    return Headline(f"{name} can be sent{by([], 'and')}: {counts or 'nothing to change'}", "warn" if counts else "good")


def details(report: Report) -> list[Block]:
    blocks: list[Block] = []
    if len(report.trees) > 1 and report.findings:
        blocks.append(_by_transport(report))
    if report.changes:
        blocks.append(_changes(report.changes))
    return [*blocks, Findings(report.findings), *(Text(note, "quiet") for note in report.notes)]


def _meets(finding: Finding, transport: str) -> bool:
    return transport in finding.transports or not finding.transports


def _subject(finding: Finding) -> Text:
    if not finding.paths:
        return Text(clip(finding.message.partition("\n")[0], 80))
    others = f" and {len(finding.paths) - 1:,} more" if finding.paths[1:] else ""
    return Text(clip(finding.paths[0], 80) + others, code=True)


def _by_transport(report: Report) -> Table:
    transports = [tree.transport for tree in report.trees]
    rows: dict[Text, dict[str, Text]] = {}
    # Last first, so that the gravest finding about an object has the last word on it.
    for finding in reversed(report.findings[:_MOST_ROWS]):
        if finding.kind == "undecided":
            verdict = Text("undecided", "warn")
        else:
            verdict = Text("fails", "bad") if finding.severity == "error" else Text("warning", "warn")
        rows.setdefault(_subject(finding), {}).update({each: verdict for each in transports if _meets(finding, each)})
    return Table(
        ["culprit", *transports],
        [[path, *(row.get(each, Text("ok", "quiet")) for each in transports)] for path, row in reversed(rows.items())],
    )


def _changes(changes: Changes) -> Section:
    rows = [[Text("broke", "bad"), _subject(finding)] for finding in changes.broke[:_MOST_ROWS]]
    rows += [[Text("mended", "good"), _subject(finding)] for finding in changes.mended[:_MOST_ROWS]]
    blocks: list[Block] = [Table(["", ""], rows)] if rows else []
    if changes.versions:
        versions = [[package, then or "absent", now or "absent"] for package, then, now in changes.versions]
        blocks.append(Table(["package", "then", "now"], versions))
    else:
        blocks.append(Text("No package version changed.", "quiet"))
    return Section(f"Since {changes.since}: {len(changes.broke)} broke, {len(changes.mended)} mended", blocks, True)
