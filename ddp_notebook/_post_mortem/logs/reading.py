"""One pass over a job's logs, which keeps a bounded record of them."""

import collections
import gzip
import io
import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from ddp_notebook._errors import WrongCall
from ddp_notebook._post_mortem.logs import lines, tracebacks
from ddp_notebook._post_mortem.logs.forms import FORMS, WEAK_CUES, LogFacts, Printer

MOST_BYTES = 4 * 2**30
_CUES = {*FORMS, *tracebacks.CUES} - WEAK_CUES
_FEW_PRINTERS, _MOST_LABELS = 256, 20_000
_LONG_TAIL, _SHORT_TAIL, _WIDEST = 200, 20, 600


def read(files: Sequence[Path], on_progress: Callable[[float], None]) -> LogFacts:
    total = sum(file.stat().st_size for file in files)
    _require_room(total, files)
    facts, done, unpacked = LogFacts(), 0, 0

    def on_read(characters: int) -> None:
        nonlocal unpacked
        unpacked += characters
        _require_room(unpacked, files)
        on_progress((done + raw.tell()) / max(total, 1))

    for index, file in enumerate(files):
        with file.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if file.suffix == ".gz" else raw
            try:
                text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="replace")
                for block in lines.blocks(text, _CUES, on_read):
                    _take(facts, index, block)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise WrongCall(f"{file} is damaged: {error}. Copy it again, or unpack what is left.") from error
            done += raw.tell()
    return facts


def _require_room(size: int, files: Sequence[Path]) -> None:
    if size > MOST_BYTES:
        what = f"{files[0]} holds" if len(files) == 1 else f"The {len(files)} logs hold"
        raise WrongCall(
            f"{what} more than the {MOST_BYTES // 2**30} GiB of text that can be read. A failure is near the end, so "
            "keep that: tail -c 1G LOG > end.log"
        )


def _take(facts: LogFacts, file: int, block: lines.LogBlock) -> None:
    cues = {*block.cues, *(cue for cue in WEAK_CUES if cue in block.text)}
    forms = [form for cue in FORMS if cue in cues for form in FORMS[cue]]
    for label, rank, text in lines.parted(block.text):
        facts.position += 1
        printer = facts.printers.get((file, label, None)) or _printer(facts, file, label, None)
        if rank is not None:
            printer.ranks.add(rank)
            printer = facts.printers.get((file, "", rank)) or _printer(facts, file, "", rank)
        if block.is_sampled:
            printer.tail.clear()
        printer.lines += 1 + block.is_sampled
        printer.tail.append((facts.position, text[:_WIDEST]))
        is_known = False
        for pattern, reader in forms:
            if found := pattern.search(text):
                reader(facts, printer, found)
                is_known = True
        printer.tracebacks.read(facts.position, text, is_known=is_known, stands_for_many=block.is_sampled)


def _printer(facts: LogFacts, file: int, label: str, rank: int | None) -> Printer:
    """A program that numbers its own lines seems to have a label for each."""
    label = label if len(facts.printers) < _MOST_LABELS else ""
    if (file, label, rank) not in facts.printers:
        height = _LONG_TAIL if len(facts.printers) < _FEW_PRINTERS else _SHORT_TAIL
        reader = tracebacks.TracebackReader(is_one_process=rank is not None or "]:" in label or "pid=" in label)
        facts.printers[file, label, rank] = Printer(file, label, rank, collections.deque(maxlen=height), reader)
    return facts.printers[file, label, rank]
