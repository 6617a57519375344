"""Reads a log as a stream, and parts its lines by who printed them.

Nearly all of a large log is routine. A block with no cue in it is passed over at the speed of a regular expression,
which keeps only each printer's last line.
"""

import collections
import contextlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TextIO

_BLOCK = 2**16
_BLOCKS_READ_WHOLE = 16  # at a file's start, which says how large the job is, and at its end, for the last lines
_LONGEST_LINE = 2**13
_MOST_PASSED, _MOST_PRINTERS = 1024, 200_000
_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\^\[\[[\d;]*m|\x00+")
_TIME = r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,:+Z-]*\]?:? "
_LABELS = "|".join(
    (
        r" {0,4}\d{1,5}:(?: |(?![^\n]))",  # srun --label
        r"\[(?!rank)[A-Za-z_]{1,30}\d{1,5}\]:",  # torchrun --tee, with the local rank
        r"\[\d{1,9},\d{1,5}\]<std(?:out|err)>:",  # mpirun --tag-output
        r"\([^()\n]{0,100}pid=\d{1,9}[^()\n]{0,60}\) ",  # Ray
        r"\[pod/[^\]\s]{1,300}\] ",  # kubectl logs --prefix
    )
)
_LABEL = re.compile(rf"(?:{_TIME})?((?:{_LABELS}){{0,4}})(?:{_TIME}(?=\[))?")
_LABEL_ALONE = re.compile(rf"\n(?:{_TIME})?((?:{_LABELS}){{1,4}})")
_LABELLED_LINE = re.compile(rf"{_LABEL_ALONE.pattern}([^\n]*)")
# torch itself puts this before its own messages and a rank's traceback. It may follow an unfinished line.
_RANK = re.compile(r"\[rank(\d{1,5})\]: ?")
_RANK_ALONE = re.compile(r"\[rank\d{1,5}\]:")
_RANKED_LINE = re.compile(rf"({_RANK_ALONE.pattern})([^\n]*)")
_TIMEOUT = "Watchdog caught collective operation timeout: WorkNCCL"  # long enough for an editor to wrap
_WRAPPED = re.compile(_TIMEOUT.replace(" ", r"\s+"))


class LogLine(NamedTuple):
    label: str  # that a launcher gave it
    rank: int | None
    text: str


class LogBlock(NamedTuple):
    text: str
    cues: Collection[str]  # those that occur in it, or just before it
    is_sampled: bool = False  # it holds only the last line of each printer


def blocks(file: TextIO, cues: Collection[str], on_read: Callable[[int], None]) -> Iterator[LogBlock]:
    letters = {cue: set(cue) for cue in cues}
    alphabet = set("".join(cues))
    passed = _PassedBlocks()
    earlier: set[str] = set()
    for text, is_near_an_end in _with_notice_of_the_ends(_texts(file, on_read)):
        held = {letter for letter in alphabet if letter in text}  # one letter is found far faster than a word
        present = {cue for cue in cues if letters[cue] <= held and cue in text}
        is_routine = not (present or earlier or is_near_an_end)
        if is_routine:
            passed.add(text)
        if passed.count >= (_MOST_PASSED if is_routine else 1):
            yield LogBlock(passed.last_lines(), (), is_sampled=True)
            passed = _PassedBlocks()
        if not is_routine:
            yield LogBlock(_WRAPPED.sub(_TIMEOUT, text), present | earlier)
        earlier = present


class _PassedBlocks:
    """Keeps the block in which each printer last appears."""

    def __init__(self) -> None:
        self.count = 0
        self._last: dict[str, tuple[int, str]] = {}

    def add(self, text: str) -> None:
        self.count += 1
        printers = _RANK_ALONE.findall(text)
        if len(printers) < text.count("\n"):
            printers += _LABEL_ALONE.findall("\n" + text)
        if len(self._last) < _MOST_PRINTERS:
            self._last.update(dict.fromkeys(printers, (self.count, text)))

    def last_lines(self) -> str:
        found: dict[str, str] = {}
        for _, text in sorted(set(self._last.values())):
            found.update(_LABELLED_LINE.findall("\n" + text))
            found.update(_RANKED_LINE.findall(text))
        return "".join(f"{label}{rest}\n" for label, rest in found.items())


def _texts(file: TextIO, on_read: Callable[[int], None]) -> Iterator[str]:
    while text := file.read(_BLOCK) + file.readline(_BLOCK):
        on_read(len(text))
        if text.startswith('{"log":'):
            text = "".join(map(_from_docker, text.split("\n")))
        yield _COLOUR.sub("", text) if "\x1b" in text or "\x00" in text or "^[[" in text else text


def _from_docker(line: str) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(line)["log"]).replace("\r", "\n").replace("\n\n", "\n")
    return line


def _with_notice_of_the_ends(texts: Iterator[str]) -> Iterator[tuple[str, bool]]:
    held: collections.deque[str] = collections.deque()
    yield from ((text, True) for text in itertools.islice(texts, _BLOCKS_READ_WHOLE))
    for text in texts:
        held.append(text)
        if len(held) > _BLOCKS_READ_WHOLE:
            yield held.popleft(), False
    yield from ((text, True) for text in held)


def parted(text: str) -> Iterator[LogLine]:
    for line in text.removesuffix("\n").split("\n") if text else ():
        found = _LABEL.match(line)
        assert found  # all of it is optional
        label, rest = found[1].strip(), line[found.end() :]
        if "[rank" not in rest or len(pieces := _RANK.split(rest)) == 1:
            yield LogLine(label, None, _cut(rest))
            continue
        for index in range(1, len(pieces), 2):
            if pieces[index + 1] or index + 2 == len(pieces):
                yield LogLine(label if index == 1 else "", int(pieces[index]), _cut(pieces[index + 1]))


def _cut(text: str) -> str:
    """A message may follow a very long progress bar, so the end is kept too."""
    return (
        text.rstrip() if len(text) <= _LONGEST_LINE else f"{text[: _LONGEST_LINE // 2]} … {text[-_LONGEST_LINE // 2 :]}"
    )
