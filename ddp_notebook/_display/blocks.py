"""The parts that a result's display is made of. `plain` draws them as text, and `markup` as HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ddp_notebook._findings import Finding

Tone = Literal["", "good", "bad", "warn", "busy", "quiet"]


@dataclass(frozen=True)
class Text:
    """Words, with `detail` as a second, smaller line. Never markup: it may come from the user."""

    text: str
    tone: Tone = ""
    detail: str = ""
    code: bool = False
    wraps: bool = True


@dataclass(frozen=True)
class Headline:
    text: str
    tone: Tone


@dataclass(frozen=True)
class Findings:
    findings: Sequence[Finding]


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[Text | str]]
    marked: Sequence[int] = ()  # rows to draw the eye to
    stacks: bool = False  # in a narrow window, each row becomes its first cell with the others, titled, below it

    @classmethod
    def of_columns(cls, columns: Mapping[str, Sequence[Text]]) -> "Table":
        """A table of the columns that have something to say."""
        filled = {title: column for title, column in columns.items() if any(cell.text for cell in column)}
        return cls(list(filled), list(zip(*filled.values(), strict=True)))


@dataclass(frozen=True)
class Verbatim:
    """Lines that keep their layout, and their ANSI colours in HTML."""

    title: str
    text: str


@dataclass(frozen=True)
class Image:
    svg: str
    description: str


@dataclass(frozen=True)
class Section:
    """Folded in HTML, and left out of text, unless `open`."""

    title: str
    blocks: Sequence["Block"]
    open: bool = False


Block = Text | Headline | Findings | Table | Verbatim | Image | Section
