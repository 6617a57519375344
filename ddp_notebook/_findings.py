"""What every result is made of: findings, and the places in the user's code that they point at."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning"]
# A vowel, unless it sounds as in "user", or an initial whose own name starts with one, as in "LSTM" and "ndarray".
_VOWEL_SOUND = re.compile(r"_*(?:[aeioAEIO]|[uU](?![A-Z]|[a-z][aeiou])|[FHLMNRSX](?![a-z])|nd|mm)")


@dataclass(frozen=True)
class Location:
    """A line of code. A notebook cell's `file` reads `In[7]`."""

    file: str
    line: int
    source: str
    function: str = ""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


@dataclass(frozen=True)
class Finding:
    """One thing to change.

    `message` says what and where in its first line, then why. In `message` and `fix`, a line
    indented by four spaces is code or a table row, and keeps its layout wherever it is shown.
    `traceback` is shown in full; `aftermath` holds what merely followed, and is shown folded.
    """

    kind: str
    severity: Severity
    message: str
    fix: str
    paths: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    locations: tuple[Location, ...] = ()
    transports: tuple[str, ...] = ()
    traceback: str = ""
    aftermath: str = ""

    # What the message says, for code to read.
    errors: tuple[str, ...] = ()  # the text of what the real transport, or real GPUs, would raise
    raised: str = ""  # the type of the exception that it is about
    missing_module: str = ""  # that the other side cannot import


def exception_name(error: BaseException) -> str:
    kind = type(error)
    return kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__name__}"


def spans(numbers: Iterable[int]) -> str:
    """Numbers with their runs joined, as in `0-510, 512-1023`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0-1, 3`."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {spans(distinct)}"


def a(noun: str) -> str:
    """`a list`, `an int`: for a word that is only known when the program runs, such as a type's name."""
    return f"{'an' if _VOWEL_SOUND.match(noun) else 'a'} {noun}"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
