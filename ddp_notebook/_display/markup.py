"""Blocks as HTML. It reads well without its style sheet, which GitHub and untrusted notebooks strip."""

import base64
import functools
import html
import importlib.resources
import itertools
import re
import textwrap
from collections.abc import Iterable

from ddp_notebook._display import colours, plain
from ddp_notebook._display.blocks import Block, Findings, Headline, Image, Section, Table, Text, Tone, Verbatim
from ddp_notebook._display.wording import printable
from ddp_notebook._findings import Finding, count

_SIGNS: dict[Tone, str] = {"good": "✓", "bad": "✕", "warn": "!", "busy": "●"}
_QUOTED_CODE = re.compile(r"`([^`\n]+)`")


@functools.cache
def asset(name: str) -> str:
    return (importlib.resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def page(body: str) -> str:
    """A whole output. The last class keeps MathJax away from the dollar signs in users' text."""
    rules = " ".join(re.sub(r"/\*.*?\*/", "", asset("result.css"), flags=re.DOTALL).split())
    return f'<div class="dn mathjax_ignore">{body}<style>{rules}</style></div>'


def escape(text: str) -> str:
    return html.escape(printable(text))


def render(blocks: Iterable[Block]) -> str:
    return "".join(map(_block, blocks))


def _block(block: Block) -> str:
    match block:
        case Headline(text, tone):
            return f'<p class="dn-headline dn-{tone}"><b>{_sign(tone)}{escape(text)}</b></p>'
        case Text(text):
            return f"<p>{_words(block)}</p>" if text else ""
        case Findings(findings):
            shown = findings[: plain.MOST_FINDINGS]
            cards = [finding(each, f"{n}. " if findings[1:] else "") for n, each in enumerate(shown, 1)]
            rest = len(findings) - len(shown)
            return "".join(cards) + (f"<p>… and {count(rest, 'more finding')}, in .findings</p>" if rest else "")
        case Table():
            return _table(block)
        case Verbatim(title, text):
            caption = f'<p class="dn-caption">{escape(title)}</p>' if title else ""
            return f"{caption}<pre>{colours.to_html(text)}</pre>"
        case Image(svg, description):
            # An untrusted notebook strips inline SVG, and keeps this.
            data = base64.b64encode(svg.encode()).decode()
            return f'<p><img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}"></p>'
        case Section(title, blocks, opened):
            return f"<details{' open' * opened}><summary>{escape(title)}</summary>{render(blocks)}</details>"


def finding(finding: Finding, number: str = "") -> str:
    first, _, why = finding.message.partition("\n")
    parts = [f'<p class="dn-what"><b>{number}{plain.mark(finding)}{_sentence(first)}</b></p>', _prose(why)]
    if finding.traceback:
        parts.append(_block(Verbatim("", finding.traceback.rstrip())))
    if finding.fix:
        parts.append(_prose(finding.fix, lead='<b class="dn-good">Fix:</b> '))
    if finding.aftermath:
        parts.append(_block(Section("What followed from it", [Verbatim("", finding.aftermath.rstrip())])))
    tone = "warn" if plain.mark(finding) else "bad"
    return f'<div class="dn-finding dn-edge-{tone}">{"".join(parts)}</div>'


def _prose(text: str, lead: str = "") -> str:
    parts = []
    for is_code, lines in itertools.groupby(_mark_code(text), key=lambda pair: pair[0]):
        chunk = "\n".join(line for _, line in lines).strip("\n")
        if is_code:
            parts += [f"<p>{lead}</p>" if lead else "", f"<pre>{escape(textwrap.dedent(chunk))}</pre>"]
            lead = ""
        elif chunk:
            parts.append(f"<p>{lead}{'<br>'.join(map(_sentence, chunk.splitlines()))}</p>")
            lead = ""
    return "".join(parts)


def _mark_code(text: str) -> Iterable[tuple[bool, str]]:
    """Each line, and whether it is code. A blank line goes with the line before it."""
    is_code = False
    for line in text.split("\n"):
        is_code = line.startswith("    ") if line.strip() else is_code
        yield is_code, line


def _sentence(text: str) -> str:
    return _QUOTED_CODE.sub(r"<code>\1</code>", escape(text))


def _sign(tone: Tone) -> str:
    return f"{_SIGNS[tone]}&nbsp;" if tone in _SIGNS else ""


def _words(words: Text | str) -> str:
    if isinstance(words, str):
        return escape(words)
    text = f"<code>{escape(words.text)}</code>" if words.code and words.text else escape(words.text)
    if words.tone:
        text = f'<span class="dn-{words.tone}">{_sign(words.tone)}{text}</span>'
    if not words.wraps:
        text = f'<span class="dn-unbroken">{text}</span>'
    return f"{text}<br><small>{escape(words.detail)}</small>" if words.detail else text


def _table(table: Table) -> str:
    head = "".join(f"<th>{escape(title)}</th>" for title in table.head) if any(table.head) else ""
    titles = {column: f' title="{escape(title)}"' for column, title in enumerate(table.head) if column and table.stacks}
    rows = "".join(
        ('<tr class="dn-marked">' if index in table.marked else "<tr>")
        + "".join(f"<td{titles.get(column, '')}>{_words(cell)}</td>" for column, cell in enumerate(row))
        + "</tr>"
        for index, row in enumerate(table.rows)
    )
    head = f"<thead><tr>{head}</tr></thead>" if head else ""
    return f'<div class="dn-table{" dn-stacks" * table.stacks}"><table>{head}<tbody>{rows}</tbody></table></div>'
