"""Quantities and users' text in the few words that a display has room for."""

import math
import re
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

ESCAPE_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][A-Z0-9]|[=>78])")
# What XML forbids, what UTF-8 cannot hold, and what a terminal would obey.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Text without colour codes, and with its other control characters spelt out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], ESCAPE_CODE.sub("", text))


def clip(text: str, width: int) -> str:
    """One printable line of at most `width` characters."""
    line = " ".join(printable(text[: 8 * width]).split())
    return line if len(line) <= width else line[: width - 1] + "…"


def listing(words: Iterable[str], conjunction: str = "and") -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def size(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.3g} TB"


def duration(seconds: float) -> str:
    if seconds < 59.95 or not math.isfinite(seconds):
        return f"{seconds:.1f} s" if seconds >= 0.095 or not seconds else f"{seconds * 1000:.2g} ms"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def span(amounts: list[float], words: Callable[[float], str]) -> str:
    low, high = words(min(amounts)), words(max(amounts))
    return "" if not max(amounts) else low if low == high else f"{low} to {high}"


def alike(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Items gathered by key, in order of first appearance."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
