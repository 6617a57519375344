"""What a terminal would show of a log: `\\r` and cursor moves redraw lines, as progress bars expect."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from ddp_notebook._display.wording import ESCAPE_CODE

WIDEST_LINE = 2000
_LONGEST_READ = 4 * WIDEST_LINE  # of a line, only this much is searched for codes
_CONTROL = re.compile(rf"(\r|\x08+|{ESCAPE_CODE.pattern})")
_UNFINISHED_CODE = re.compile(r"\x1b(\[[0-?]{0,40})?\Z")
_MOVE = re.compile(r"\x1b\[(\d{0,4})([ABFGK])")
_MOST_COLOUR_CODES = 200  # characters of them that one line hands on to the next


@dataclass
class Line:
    order: int  # among the lines of all screens that share a clock
    text: str = ""  # with its colour codes
    cut: int = 0  # characters that it had no room for

    def __str__(self) -> str:
        return f"{self.text} … and {self.cut:,} more characters" if self.cut else self.text


class Screen:
    """Keeps the last `height` lines. The cost of a write is bounded by that, however much is written."""

    def __init__(self, height: int, clock: Iterator[int] | None = None) -> None:
        self.dropped = 0
        self._height, self._clock = height, clock or count()
        self._lines = [Line(-1)]
        self._up = 0  # how far the cursor is above the last line
        self._at_start = True
        self._colour = ""
        self._held = ""

    @property
    def lines(self) -> list[Line]:
        last = len(self._lines)
        while last and self._lines[last - 1].order < 0:
            last -= 1
        return self._lines[:last]

    def write(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if unfinished := _UNFINISHED_CODE.search(text, max(0, len(text) - 50)):
            text, self._held = text[: unfinished.start()], unfinished[0]
        for number, line in enumerate(self._skip_unseen(text).split("\n")):
            if number:
                self._obey("\n")
            self._draw(line)
        extra = len(self._lines) - 1 - self._height
        if extra > 0:
            del self._lines[:extra]
            self.dropped += extra
            self._up = min(self._up, self._height)

    def _skip_unseen(self, text: str) -> str:
        """Leave out what would scroll away within this one write."""
        if text.count("\n") - text.count("\x1b[A") > self._height:
            skipped, *kept = text.rsplit("\n", self._height + 1)
            self.dropped += len(self._lines) + skipped.count("\n")
            self._lines, self._up, self._at_start, self._colour = [Line(-1)], 0, True, ""
            text = "\n".join(kept)
        return text

    def _draw(self, line: str) -> None:
        if len(line) > _LONGEST_READ:
            line = line[max(0, line.rfind("\r", 0, -1)) :]  # Earlier redraws are covered by the last.
        for index, piece in enumerate(_CONTROL.split(line[:_LONGEST_READ])):
            if index % 2:
                self._obey(piece)
            elif piece:
                self._put(piece)
        if rest := line[_LONGEST_READ:]:
            self._put(rest)

    def _put(self, piece: str) -> None:
        line = self._lines[-1 - self._up]
        if line.order < 0:
            line.order = next(self._clock)
        if self._at_start:
            line.text, line.cut, self._at_start = self._colour, 0, False
        room = 0 if line.cut else max(0, WIDEST_LINE - len(line.text))
        line.text += piece[:room]
        line.cut += max(0, len(piece) - room)

    def _obey(self, code: str) -> None:
        line = self._lines[-1 - self._up]
        if code == "\n":
            if line.order < 0:
                line.order = next(self._clock)
            if self._up:
                self._up -= 1
            else:
                self._lines.append(Line(-1))
            self._at_start = True
        elif code == "\r":
            self._at_start = True
        elif code[0] == "\x08":
            line.text = line.text[: -len(code)]
        elif code.startswith("\x1b[") and code.endswith("m"):
            reset = code in ("\x1b[m", "\x1b[0m") or len(self._colour + code) > _MOST_COLOUR_CODES
            self._colour = "" if reset else self._colour + code
            if not self._at_start and len(line.text + code) < WIDEST_LINE:
                line.text += code
        elif move := _MOVE.fullmatch(code):
            self._move(move[2], int(move[1] or 0), line)

    def _move(self, letter: str, amount: int, line: Line) -> None:
        if letter != "K":
            up = {"A": 1, "F": 1, "B": -1, "G": 0}[letter] * (amount or 1)
            self._up, self._at_start = max(0, min(self._up + up, len(self._lines) - 1)), True
        elif amount or self._at_start:
            line.text, line.cut = "", 0


def ending(log: str, height: int) -> str:
    """The last lines of a log as they were left on screen, after a count of the others."""
    screen = Screen(height)
    screen.write(log)
    lines = [str(line) for line in screen.lines]
    return "\n".join([f"… {screen.dropped:,} earlier lines", *lines] if screen.dropped else lines).rstrip()
