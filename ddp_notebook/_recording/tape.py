"""The files that one rank of a recorded job writes. Their size is bounded however long the job runs."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ddp_notebook import _json
from ddp_notebook._protocol import wire
from ddp_notebook._protocol.codec import to_line, to_lines
from ddp_notebook._protocol.events import Event, Exited, Frequent, Sealed

FORMAT, VERSION = "ddp_notebook recording", 3
HEADERS = "rank-*.json"
SEGMENT_BYTES = 4 * 2**20
_LAST_SEGMENTS_KEPT = 3  # and the first, since most faults are there from the start


@dataclass(frozen=True)
class Header:
    format: str
    version: int
    rank: int
    world_size: int
    host: str
    script: str
    versions: Mapping[str, str]


class RankFiles:
    def __init__(self, folder: Path, rank: int) -> None:
        self.rank, self._folder = rank, folder
        self.header, self.events, self.log, self.stack = (
            folder / f"rank-{rank}.{ending}" for ending in ("json", "events", "log", "stack")
        )

    def segment(self, number: int) -> Path:
        return self._folder / f"rank-{self.rank}.{number:08}.steps"

    def segments(self) -> list[Path]:
        return sorted(self._folder.glob(f"rank-{self.rank}.*.steps"))


class Tape:
    """Nothing is buffered, so that a kill loses nothing."""

    def __init__(self, files: RankFiles, header: Header) -> None:
        earlier = (files.events, files.log, files.stack, *files.segments())
        taken = [path for path in (files.header, *earlier) if path.exists() and path.stat().st_size]
        if taken and not (taken[0] == files.header and f'"{FORMAT}"'.encode() in files.header.read_bytes()):
            raise SystemExit(f"{taken[0]} is not from a recording, so it is not replaced. Name another --folder.")
        for old in earlier:
            old.unlink(missing_ok=True)
        files.header.write_text(json.dumps(_json.encode(header), indent=1) + "\n")
        self._files, self._number, self._written = files, 0, 0
        self._rare, self._frequent = _open(files.events), _open(files.segment(0))

    def write(self, events: list[Event]) -> None:
        rare = to_lines([event for event in events if not isinstance(event, Frequent)])
        frequent = to_lines([event for event in events if isinstance(event, Frequent)])
        wire.write_all(self._rare, rare)
        wire.write_all(self._frequent, frequent)
        self._written += len(frequent)
        if any(isinstance(event, Exited) for event in events):
            seal = to_line(Sealed(os.fstat(self._rare).st_size, self._number, self._written))
            for descriptor in (self._frequent, self._rare):
                wire.write_all(descriptor, seal)
        elif self._written >= SEGMENT_BYTES:
            os.close(self._frequent)
            self._number, self._written = self._number + 1, 0
            self._frequent = _open(self._files.segment(self._number))
            if self._number > _LAST_SEGMENTS_KEPT:
                self._files.segment(self._number - _LAST_SEGMENTS_KEPT).unlink(missing_ok=True)


def _open(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
