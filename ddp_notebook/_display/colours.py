"""A log's ANSI colours as HTML."""

import re
from html import escape

from ddp_notebook._display.wording import printable

_CODE = re.compile(r"\x1b\[([0-9;]{0,60})m")
# Mid tones, so that each is legible on a light page and on a dark one. Black and white follow the page.
_PALETTE = ("", "#e0443e", "#2c9c4b", "#b8860b", "#3b82e6", "#b85cc9", "#1a9ca6", "")
_EFFECTS = {1: ("font-weight", "bold"), 2: ("opacity", "0.7"), 3: ("font-style", "italic")}
_EFFECTS[4] = ("text-decoration", "underline")
_UNDO = {22: ("font-weight", "opacity"), 23: ("font-style",), 24: ("text-decoration",)}
_UNDO |= {39: ("color",), 49: ("background-color",)}


def to_html(text: str) -> str:
    style: dict[str, str] = {}
    parts = []
    for index, piece in enumerate(_CODE.split(text)):
        if index % 2:
            _apply([int(number or 0) for number in piece.split(";")], style)
        elif piece:
            css = ";".join(f"{name}:{value}" for name, value in style.items() if value)
            safe = escape(printable(piece), quote=False)
            parts.append(f'<span style="{css}">{safe}</span>' if css else safe)
    return "".join(parts)


def _apply(codes: list[int], style: dict[str, str]) -> None:
    while codes:
        code = codes.pop(0)
        if code == 0:
            style.clear()
        elif code in _EFFECTS:
            style.update([_EFFECTS[code]])
        elif code in _UNDO:
            style.update(dict.fromkeys(_UNDO[code], ""))
        elif code // 10 in (3, 4, 9, 10):
            colour = _extended(codes) if code % 10 == 8 else _PALETTE[code % 10 % 8]
            style["color" if code // 10 in (3, 9) else "background-color"] = colour


def _extended(codes: list[int]) -> str:
    """Take a `5;n` or `2;r;g;b` colour off the front of `codes`."""
    length = 2 if codes[:1] == [5] else 4
    values = [min(value, 255) for value in codes[1:length]]
    del codes[:length]
    if len(values) != length - 1:
        return ""
    if length == 2:
        (number,) = values
        if number < 16:
            return _PALETTE[number % 8]
        cube = [(number - 16) // step % 6 for step in (36, 6, 1)]
        values = [level and 55 + 40 * level for level in cube] if number < 232 else [8 + 10 * (number - 232)] * 3
    return "#" + bytes(values).hex()
