"""Blocks as text, for a terminal, `str()` and the plain half of a notebook's output."""

import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from ddp_notebook._display.blocks import Block, Findings, Headline, Section, Table, Text, Verbatim
from ddp_notebook._display.wording import printable
from ddp_notebook._findings import Finding, count

MOST_FINDINGS = 50


def render(blocks: Iterable[Block]) -> str:
    return printable("\n\n".join(part for block in blocks for part in _paragraphs(block) if part))


def write(text: str) -> None:
    """Print, even where the terminal's encoding lacks some of the characters."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _paragraphs(block: Block) -> Iterator[str]:
    match block:
        case Headline() | Text():
            yield block.text
        case Findings(findings):
            for number, finding in enumerate(findings[:MOST_FINDINGS], 1):
                yield _finding(finding, f"{number}. " if len(findings) > 1 else "")
            if len(findings) > MOST_FINDINGS:
                yield f"… and {count(len(findings) - MOST_FINDINGS, 'more finding')}, in .findings"
        case Table():
            yield _table(block)
        case Verbatim():
            yield f"{block.title}:\n{textwrap.indent(block.text, '  ')}" if block.title else block.text
        case Section(open=True):
            yield f"{block.title}\n" + textwrap.indent(render(block.blocks), "  ")


def _finding(finding: Finding, number: str) -> str:
    first, _, why = finding.message.partition("\n")
    parts = [why.rstrip()]
    if finding.traceback:
        parts.append(f"\n{finding.traceback.rstrip()}\n")
    if finding.aftermath:
        followed = finding.aftermath.strip().splitlines()
        parts.append(f"Then: {followed[0]}" + (" (the rest is in .aftermath)" if followed[1:] else ""))
    if finding.fix:
        parts.append(f"Fix: {finding.fix}")
    body = textwrap.indent("\n".join(filter(None, parts)), " " * (len(number) or 2))
    return f"{number}{mark(finding)}{first}\n{body}".rstrip()


def mark(finding: Finding) -> str:
    """What sets a finding apart from a plain error."""
    if finding.kind == "undecided":
        return "Undecided: "
    return "Warning: " if finding.severity == "warning" else ""


def _table(table: Table) -> str:
    lines: list[Sequence[str]] = [table.head] if any(table.head) else []
    for row in table.rows:
        cells = [cell if isinstance(cell, Text) else Text(cell) for cell in row]
        lines.append([printable(cell.text) for cell in cells])
        if any(cell.detail for cell in cells):
            lines.append([printable(cell.detail) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
