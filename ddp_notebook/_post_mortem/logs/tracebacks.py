"""Reads Python's tracebacks out of one printer's lines.

Whatever stands before a traceback's lines, such as a time or a host, is a margin. Its width is taken from the frames.
"""

import collections
import re
from dataclasses import dataclass, field, replace
from typing import Literal

from ddp_notebook._findings import Location

CUES = ("most recent call", 'File "', "Fatal Python error", "OutOfMemoryError")
_HEADING = re.compile(r"Traceback \(most recent call last\)")
_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9})(?:,? in (\S+))?')
_RICH_FRAME = re.compile(r"│ (\S+):(\d{1,9}) in ?(\S*)")
_RICH_SOURCE = re.compile(r"│ ❱ +\d+ [│ ]*(.*?) *│?$")
_RAISED = re.compile(r"((?:[\w<>]{1,99}\.){0,20}[A-Za-z_]\w{0,99})(?:: ?(.*))?")
_NAME = r"(?:\w{1,99}\.){0,20}(?:[A-Z]\w{0,99}?)?(?:Error|Exception|Exit|Interrupt)"
_SURELY_RAISED = re.compile(rf"(?<![\w.])({_NAME}(?:\(\w+\))?)(?:: ?(.*))?$")
# Python prints the name, the colon and the message one by one, so a peer's words may come between them.
_GLUED = re.compile(r"((?:\w{1,99}\.){0,20}[A-Z]\w{1,99}?Error)(?!\()(?:[.: ]*\w*Error)*[.: ]*(.*)")
_BARE = re.compile(r"[ >]{0,8}(?:\w{1,99}\.){0,20}[A-Z]\w{1,99}Error: ")
_REPEATED = re.compile(r"(.{6,200}?)\1+(.*)")
_FATAL = re.compile(r"Fatal Python error: (Segmentation fault|Aborted|Bus error|Illegal instruction|Floating.point)")
_SPAWNED = re.compile(r"-- Process (\d{1,5}) terminated with the following error")
_CHAINED = re.compile(r"(During handling of the above exception)|The above exception was the direct cause")
_HARMLESS = re.compile(r"Exception ignored|--- Logging error ---")
_AS_A_WARNING = re.compile(r"\b[WIV]\d{4} \d\d:\d\d:\d\d|\b(WARNING|INFO|DEBUG)\b")
_IN_A_THREAD = re.compile(r"Exception in thread ")
# What libraries log while a process ends is neither part of its exception, nor a sign that it went on.
_OF_A_LIBRARY = re.compile(
    r"[EWIF]\d{3,4} \d\d:\d\d|\[[EWI] |NCCL (INFO|WARN)|frame #|Exception raised from|wandb:|thread: \["
)
_NOT_A_LETTER = re.compile(r"[\W\d_]+")
_MOST_LINES, _MOST_OF_A_MESSAGE, _MOST_KEPT = 600, 30, 3
_LINES_TO_GO_ON = 3


@dataclass(eq=False)
class PrintedError:
    position: int
    kind: Literal["raised", "thread", "harmless", "crash"] = "raised"
    frames: list[Location] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    type: str = ""  # empty while its frames are being read, and in a traceback that is cut short
    message: list[str] = field(default_factory=list)
    earlier: "PrintedError | None" = None
    is_raised_from: bool = False  # and not merely while `earlier` was handled
    worker: str = ""  # the message with which a DataLoader or DataParallel raised it again
    rank: int | None = None  # where the text around it says so
    is_headless: bool = False
    went_on: bool = False  # its printer carried on with its routine, so it was caught


class TracebackReader:
    def __init__(self, *, is_one_process: bool) -> None:
        self._is_one_process = is_one_process
        self.found: list[PrintedError] = []
        self.next_rank: int | None = None
        self._last: PrintedError | None = None
        self._state: Literal["outside", "frames", "message", "after"] = "outside"
        self._margin = self._others = 0
        self._chain: re.Match[str] | None = None
        self._before: collections.deque[str] = collections.deque([""], maxlen=8)
        self._routine: set[str] = set()
        self._after: collections.Counter[str] = collections.Counter()

    def read(self, position: int, text: str, *, is_known: bool, stands_for_many: bool) -> None:
        """`is_known` says that the line is a library's or a launcher's."""
        if ("Traceback" in text or "Process" in text or "Fatal" in text) and self._is_heading(position, text):
            return
        if self._state != "frames" and ('File "' in text or "Error" in text):
            self._open_without_heading(position, text)
        if self._last and self._state == "frames":
            self._read_frame(self._last, text)
            return
        if self._last and self._state != "outside":
            self._read_after(self._last, text, 0 if is_known else _LINES_TO_GO_ON if stands_for_many else 1)
        if text:
            self._before.append(text)

    def _is_heading(self, position: int, text: str) -> bool:
        last, headings = self._last, len(_HEADING.findall(text))
        if spawned := _SPAWNED.search(text):
            self.next_rank = int(spawned[1])
        elif fatal := _FATAL.search(text):
            self._open(PrintedError(position, "crash", type=fatal[1]))
        elif not headings:
            return False
        elif last and self._state == "frames" and not last.type and not last.is_headless:
            self._others += headings  # processes that share a label are printing at once
        elif last and "Original Traceback" in text and self._state == "message":
            self._read_original(last)
        else:
            self._open(self._announced(position, text))
            self._others = headings - 1
        return True

    def _read_original(self, error: PrintedError) -> None:
        """The exception was raised again, from another thread or process, and its text is the first traceback."""
        error.worker, error.type, error.message, self._state = "\n".join(error.message), "", [], "frames"
        error.lines.append("Original Traceback (most recent call last):")

    def _open_without_heading(self, position: int, text: str) -> None:
        """People paste a traceback's end, or its last line alone. Or a peer is still printing its own."""
        if self._state == "message" and not self._others:
            return
        frame = _FRAME.search(text)
        is_faulthandlers = frame and f"line {frame[2]} in " in frame[0]
        if (frame and not is_faulthandlers) or _BARE.match(text):
            shared = list(self._last.frames) if self._last and self._others and frame else []
            self._open(PrintedError(position, frames=shared, is_headless=True))
            self._others = max(0, self._others - 1)
            self._margin = 0 if frame else len(text) - len(text.lstrip(" >"))

    def _announced(self, position: int, text: str) -> PrintedError:
        error = PrintedError(position, lines=["Traceback (most recent call last):"], rank=self.next_rank)
        self.next_rank = None
        if self._chain and (earlier := self._last):
            if earlier in self.found:
                self.found.remove(earlier)
            error.lines[:0] = [*earlier.lines[-_MOST_LINES // 2 :], "", self._chain.string[self._chain.start() :], ""]
            error.position, error.kind, error.rank = earlier.position, earlier.kind, earlier.rank
            error.went_on = bool(_AS_A_WARNING.search(text))
            is_long = len(earlier.lines) > _MOST_LINES // 2  # a loop that retries can chain without end
            error.earlier, error.is_raised_from = (is_long and earlier.earlier) or earlier, not self._chain[1]
        elif _IN_A_THREAD.search(self._before[-1]):
            error.kind = "thread"
        elif _HARMLESS.search(self._before[-1]):
            error.kind = "harmless"
        else:
            error.went_on = bool(_AS_A_WARNING.search(text))
        return error

    def _open(self, error: PrintedError) -> None:
        """Of many tracebacks, the first that may be fatal and the last are kept."""
        if self._last and self._is_one_process and not self._chain and not self._routine.isdisjoint(self._after):
            self._last.went_on = True
        if self._state == "outside":
            self._routine = {_shape(line) for line in self._before if line[:1] != " "} - {""}
        self._last, self._state, self._chain, self._margin = error, "frames", None, 0
        self._after.clear()
        self.found.append(error)
        if len(self.found) > 4 * _MOST_KEPT:
            lesser = (each for each in self.found[:-1] if each.went_on or each.kind != "raised" or not each.type)
            self.found.remove(next(lesser, self.found[-_MOST_KEPT]))

    def _read_frame(self, error: PrintedError, text: str) -> None:
        own = text[self._margin :]
        glued = _GLUED.match(own) if error.kind != "crash" else None
        if not glued and (frame := _FRAME.search(text) or _RICH_FRAME.search(text)):
            if not error.frames or not own[: max(0, frame.start() - self._margin)].strip():
                self._margin = max(0, frame.start() - (2 if frame.re is _FRAME else 0))
            self._add_frame(error, Location(frame[1], int(frame[2]), "", frame[3] or ""))
        elif error.kind == "crash":
            self._state = "outside" if error.frames else "frames"  # the other threads follow
        elif "│" in own or own.startswith("╰"):
            if (source := _RICH_SOURCE.search(own)) and error.frames:
                self._add_source(error, source[1])
        elif raised := self._raised(error, own, text) or glued:
            said = [raised[1], raised[2] or ""]
            is_tangled = self._others or raised is glued
            error.type, *error.message = (_once(part.lstrip(": ")) for part in said) if is_tangled else said
            self._keep(error, ": ".join(filter(None, (error.type, *error.message))))
            self._state = "message"
            if "RayTaskError" in error.type:
                self._read_original(error)
        elif error.is_headless and error.frames and error.frames[-1].source and own[:1].strip():
            self._state = "outside"  # a stack that was printed for another reason
        elif own.strip(" ^~") and error.frames and (own[0] == " " or _shape(own) not in self._routine):
            self._add_source(error, _once(own.strip()) if self._others or error.is_headless else own.strip())

    def _raised(self, error: PrintedError, own: str, text: str) -> re.Match[str] | None:
        if own[:1] in ("", " ") or _OF_A_LIBRARY.match(own):
            return None
        if (found := _SURELY_RAISED.match(own)) or not error.frames:
            return found
        if not error.is_headless and (other := _RAISED.fullmatch(own)) and _shape(own) not in self._routine:
            name = other[1].rpartition(".")[2]
            if name[:1].isupper() != name.isupper() or ("." in other[1] and other[2]):
                return other
        # A margin may vary in width, and a progress bar may come first.
        is_possible = error.frames[-1].source and ": " in text and not _GLUED.match(own)
        return _SURELY_RAISED.search(text) if is_possible else None

    def _add_frame(self, error: PrintedError, frame: Location) -> None:
        is_shared = self._others or error.is_headless
        if not (is_shared and any((each.file, each.line) == (frame.file, frame.line) for each in error.frames)):
            error.frames.append(frame)
            del error.frames[_MOST_LINES // 2 : -_MOST_LINES // 2]
            self._keep(error, f'  File "{frame.file}", line {frame.line}, in {frame.function}'.removesuffix(", in "))

    def _add_source(self, error: PrintedError, source: str) -> None:
        if not error.frames[-1].source:
            error.frames[-1] = replace(error.frames[-1], source=source)
            self._keep(error, f"    {source}")

    def _read_after(self, error: PrintedError, text: str, weight: int) -> None:
        own = text[self._margin :]
        if chain := _CHAINED.search(text):
            self._chain, self._state = chain, "after"
        elif not weight or _OF_A_LIBRARY.search(text) or (not own.strip() and any(error.message)):
            self._state = "after"
        elif own.strip():
            shape = _shape(own)
            is_routine = shape in self._routine or _shape(text) in self._routine
            if self._state == "message" and not is_routine and len(error.message) < _MOST_OF_A_MESSAGE:
                error.message.append(own)
                self._keep(error, own)
            if own[0] not in " \t" and any(map(str.isdigit, own)) and len(self._after) < _MOST_LINES:
                self._after[shape] += weight
                if self._after[shape] >= _LINES_TO_GO_ON + self._others:
                    error.message[1:] = [line for line in error.message[1:] if _shape(line) != shape]
                    error.went_on, self._state = True, "outside"

    def _keep(self, error: PrintedError, line: str) -> None:
        error.lines.append(line)
        if len(error.lines) > _MOST_LINES:
            del error.lines[_MOST_LINES // 2]


def _shape(line: str) -> str:
    """Alike for the lines that a loop prints in each step."""
    return _NOT_A_LETTER.sub("", line[:200])[:24]


def _once(text: str) -> str:
    """What several processes printed at the same moment."""
    found = _REPEATED.match(text)
    return found[1] + found[2] if found and found[1].strip(found[1][0]) else text
