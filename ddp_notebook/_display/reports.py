"""A check's report as blocks: the verdict, what to change, and what changed since an earlier report."""

import dataclasses

from ddp_notebook._display import notebook
from ddp_notebook._display.blocks import Block, Findings, Headline, Section, Table, Text
from ddp_notebook._display.wording import clip, listing
from ddp_notebook._findings import Finding, count
from ddp_notebook._results.report import Changes, Mending, Report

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
        met = [each for each in transports if any(meets(finding, each) for finding in findings)] or transports
        return f" by {listing(met, conjunction)}" if met else ""

    if errors:
        return Headline(f"{name} cannot be sent{by(errors, 'or')}: {counts}", "bad")
    if undecided:
        return Headline(f"Cannot tell whether {name} can be sent{by(undecided, 'or')}: {counts}", "warn")
    return Headline(f"{name} can be sent{by([], 'and')}: {counts or 'nothing to change'}", "warn" if counts else "good")


def under(report: Report, transport: str) -> list[Block]:
    """The verdict of one tab, since the headline may be about another."""
    findings = tuple(finding for finding in report.findings if meets(finding, transport))
    trees = tuple(tree for tree in report.trees if tree.transport == transport)
    verdict = headline(dataclasses.replace(report, findings=findings, trees=trees))
    others = [each.transport for each in report.trees if _fails(report, each.transport)]
    aside = f" What is to change is under {listing(others)}." if others and transport not in others else ""
    return [Text(f"{verdict.text}.{aside}", verdict.tone)] if report.trees[1:] else []


def _fails(report: Report, transport: str) -> bool:
    return any(meets(each, transport) and each.severity == "error" for each in report.findings)


def details(report: Report) -> list[Block]:
    blocks: list[Block] = []
    if len(report.trees) > 1 and report.findings:
        blocks.append(_by_transport(report))
    if report.changes:
        blocks.append(_changes(report.changes))
    offer = "For a cell that mends what it can, run %ddp_fix, or read the report's fix_cell."
    notes = [*report.notes, *([offer] if report._mender and notebook.kernel() else [])]
    return [*blocks, Findings(report.findings), *(Text(note, "quiet") for note in notes)]


def mending(report: Report, result: Mending | None, cell: str) -> list[Block]:
    """What a fix cell does and leaves, and what to change for good. `cell` is what to call it."""
    name = clip(report.name, 80)
    if result is None or not (result.cell or result.left or result.notes):
        return [Headline(f"{name} can be sent as it is: nothing to fix", "good")]
    if not result.cell:
        blocks: list[Block] = [Headline(f"No cell was found that mends {name}", "bad")]
    elif result.left:
        blocks = [Headline(f"{cell} mends part of {name}, and leaves {count(len(result.left), 'thing')}", "warn")]
    else:
        blocks = [
            Headline(f"{cell} mends {name}: it was run in a copy of this process, and {name} went through", "good")
        ]
    if result.left:
        rows: list[list[Text | str]] = [[Text(clip(at, 80), code=True), why] for at, why in result.left[:_MOST_ROWS]]
        blocks.append(Table(["left", "why"], rows))
    blocks += [Text(note, "quiet") for note in result.notes]
    errors = [finding for finding in report.findings if finding.severity == "error"][:_MOST_ROWS]
    if result.cell:
        blocks.append(Text("Read it, then run it. It changes the live objects only. In the source, for good:"))
    advice = [finding.fix.partition("\n")[0].rstrip(":.") + "." for finding in errors]
    return [*blocks, Table(["", ""], list(zip(map(_subject, errors), advice, strict=True)))]


def meets(finding: Finding, transport: str) -> bool:
    return transport in finding.transports or not finding.transports


def _subject(finding: Finding) -> Text:
    if not finding.paths:
        return Text(clip(finding.message.partition("\n")[0], 80))
    others = f" and {len(finding.paths) - 1:,} more" if finding.paths[1:] else ""
    return Text(clip(finding.paths[0], 80) + others, code=True)


def _by_transport(report: Report) -> Table:
    transports = [tree.transport for tree in report.trees]
    rows: dict[Text, dict[str, Text]] = {}
    for finding in sorted(report.findings, key=lambda finding: finding.severity != "error"):
        if finding.kind == "undecided":
            verdict = Text("undecided", "warn")
        else:
            verdict = Text("fails", "bad") if finding.severity == "error" else Text("warning", "warn")
        row = rows.setdefault(_subject(finding), {})
        row.update({each: verdict for each in transports if meets(finding, each) and each not in row})
    listed = [[path, *(row.get(each, Text("ok", "quiet")) for each in transports)] for path, row in rows.items()]
    if rest := list(rows.values())[_MOST_ROWS:]:
        gravest = (next((row[each] for row in rest if each in row), Text("ok", "quiet")) for each in transports)
        listed[_MOST_ROWS:] = [[Text(f"{len(rest):,} more"), *gravest]]
    return Table(["culprit", *transports], listed, stacks=len(transports) > 2)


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
