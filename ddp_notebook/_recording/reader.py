"""Reads the folder that `python -m ddp_notebook` recorded a job to, and diagnoses it like a live trial."""

import collections
import dataclasses
import functools
import itertools
import json
import re
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddp_notebook import _diagnose, _findings, _json
from ddp_notebook._diagnose import snapshot
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol import codec
from ddp_notebook._protocol.channels import MAX_RANKS, CallId, Channel
from ddp_notebook._protocol.events import Called, Event, Exited, Raised, Sealed, Stacks, Stepped, Thread
from ddp_notebook._recording import earlier_versions, tape
from ddp_notebook._results import trial
from ddp_notebook._results.trial import Outcome, Trial
from ddp_notebook._stacks import dumps

_FATAL = {"Segmentation": signal.SIGSEGV, "Aborted": signal.SIGABRT, "Bus": signal.SIGBUS, "Illegal": signal.SIGILL}
_FATAL_LINE = re.compile(r"Fatal Python error: (\w+)")
_LONGEST_HEADER = 2**16
_LONGEST_LINE = 2**26


def read(folder: Path) -> Trial:
    folder = max(headers_in(folder), key=lambda file: file.stat().st_mtime).parent  # the newest job's
    first = _header(min(folder.glob(tape.HEADERS), key=lambda file: (len(file.name), file.name)))
    files = [tape.RankFiles(folder, rank) for rank in range(first.world_size)]
    headers = {own.rank: _header(own.header) for own in files if own.header.exists()}
    diagnosis = _diagnose.Diagnosis(first.world_size)
    history = diagnosis.history
    records = {rank: _Record(files[rank], headers[rank].version) for rank in headers}
    for events in itertools.zip_longest(*(record.events() for record in records.values())):
        for rank, event in zip(headers, events, strict=True):
            if event is not None:
                diagnosis.add(rank, event)
    passed = set[CallId]().union(*(record.passed for record in records.values()))
    behind = {rank for call_id in passed for rank in history.ledger.absent(call_id)}
    cut = {rank: file for rank, record in records.items() if (file := record.cut_short(history, behind))}
    for rank in cut:
        history.ranks[rank].is_cut_short = True
    outcome = _settle(history, [files[rank] for rank in headers])
    if cut and all(record.exited and not record.exited.code for record in history.ranks):
        outcome = "finished"
    missing = [rank for rank in range(first.world_size) if rank not in headers]
    hosts = {header.host for header in headers.values()}
    ranks = [
        dataclasses.replace(rank, state="lost")
        if rank.rank in missing
        else dataclasses.replace(rank, node=headers[rank.rank].host * (len(hosts) > 1), **_log(files[rank.rank]))
        for rank in snapshot.ranks(history, final=True)
    ]
    # With a rank's record missing, who waited for whom is unknown.
    findings = diagnosis.findings("failed" if missing or cut else outcome)
    return Trial(
        first.script,
        "ddp",
        f"a recording of {_findings.count(first.world_size, 'rank')}",
        "stopped" if outcome == "timed-out" else outcome,
        tuple(ranks),
        (*findings, *([_missing(missing, folder)] if missing else []), *itertools.starmap(_cut_short, cut.items())),
        notes=snapshot.notes(history),
        versions=first.versions,
        steps=min(record.steps for record in history.ranks),
        unwatched=tuple(history.unwatched),
    )


def headers_in(folder: Path) -> list[Path]:
    return list(folder.glob(tape.HEADERS)) or list(folder.glob(f"*/{tape.HEADERS}"))


def _header(file: Path) -> tape.Header:
    try:
        with file.open("rb") as opened:
            data = json.loads(opened.read(_LONGEST_HEADER))
        version = data.get("version") if isinstance(data, dict) else None
        if type(version) is not int or version <= tape.VERSION:
            header = _json.decode(tape.Header, data)
            if header.format == tape.FORMAT and 0 <= header.rank < header.world_size <= MAX_RANKS:
                return header
            raise ValueError("it is not a rank's header")
    except (OSError, ValueError) as error:
        raise WrongCall(f"{file} is damaged or foreign: {error}. Copy the recording again.") from error
    raise WrongCall(f"{file} is from a newer ddp_notebook, with format version {version}. Upgrade to open it.")


class _Record:
    """One rank's files of events, and the signs that one of them lacks its end."""

    def __init__(self, files: tape.RankFiles, version: int) -> None:
        self._from_line = codec.from_line if version > earlier_versions.LAST else earlier_versions.from_line
        self._files, self._parts = files, (files.events, *files.segments())
        self._broken: list[Path] = []  # they end in the middle of a line
        self._seal: Sealed | None = None
        self._entered: dict[Channel, int] = {}
        self._passed: collections.deque[dict[Channel, int]] = collections.deque([{}], maxlen=3)

    def events(self) -> Iterator[Event]:
        for file in filter(Path.exists, self._parts):
            with file.open("rb") as lines:
                for number, line in enumerate(iter(functools.partial(lines.readline, _LONGEST_LINE), b""), 1):
                    try:
                        if not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
                            self._broken.append(file)
                        elif line.strip():
                            yield self._noting(self._from_line(line))
                    except ValueError as error:
                        raise WrongCall(f"{file} is damaged at line {number}: {error}. Copy it again.") from error

    @property
    def passed(self) -> set[CallId]:
        """The rank has finished two steps since these, which it could not have without its peers' gradients."""
        return set(self._passed[0].items())

    def cut_short(self, history: History, behind: set[int]) -> Path | None:
        """A kill can cut the very last line short, and that is no damage."""
        rank, last = self._files.rank, self._parts[-1]
        if seal := self._seal:
            for file, size in ((self._files.events, seal.rare), (self._files.segment(seal.segment), seal.frequent)):
                if not file.exists() or file.stat().st_size < size:
                    return file
        if broken := [file for file in self._broken if file != last or history.ranks[rank].exited]:
            return broken[0]
        return last if rank in behind else None

    def _noting(self, event: Event) -> Event:
        match event:
            case Sealed():
                self._seal = event
            case Called(origin="gradients"):
                self._entered[event.channel] = event.number
            case Stepped():
                self._passed.append(dict(self._entered))
        return event


def _settle(history: History, recorded: list[tape.RankFiles]) -> Outcome:
    """Works out how each rank ended, since one that was killed could not say."""
    silent, crashes_at_exit, ended_from_outside = [], {}, False
    for files in recorded:
        record = history.ranks[files.rank]
        text = files.stack.read_text(errors="replace") if files.stack.exists() else ""
        threads = [_with_sources(thread, history, files.rank) for thread in dumps.parse(text)]
        crash = _crash(text, threads)
        if crash and record.has_left:
            crashes_at_exit[files.rank] = crash
        elif crash and record.exited is None:
            history.add(files.rank, crash)
        elif record.exited is None and threads:  # SIGTERM: from the launcher, after a peer failed, or from the user
            history.add(files.rank, Stacks(tuple(threads)))
            ended_from_outside = True
        elif record.exited is None and record.failure is None:
            silent.append(files.rank)
        ended_from_outside |= record.interrupted
    records = history.ranks
    has_cause = any(record.has_died or (record.failure and not record.failure.disconnected) for record in records)
    cut_off = [record for record in records if record.failure and record.failure.disconnected]
    if _diagnose.is_deadlocked(history):
        outcome: Outcome = "deadlocked"
    elif has_cause:
        outcome = "failed"
    elif crashes_at_exit and not cut_off:  # where a peer needed such a rank, its leaving is the fault
        for rank, crash in crashes_at_exit.items():
            history.add(rank, crash)
        outcome = "failed"
    elif silent and (cut_off or ended_from_outside):
        for rank in silent:
            history.add(rank, Exited(None))
        outcome = "failed"
    elif silent or ended_from_outside:
        for record in cut_off:  # they only outlived a peer by an instant
            record.raised = [entry for entry in record.raised if not _is_disconnection(entry)]
            record.exited = None
        outcome = "timed-out"
    else:
        outcome = "failed" if cut_off else "finished"
    history.freeze()
    return outcome


def _crash(dump: str, threads: list[Thread]) -> Exited | None:
    fatal = _FATAL_LINE.search(dump)
    return Exited(-_FATAL.get(fatal[1], signal.SIGFPE), threads[0] if threads else None) if fatal else None


def _is_disconnection(entry: Raised) -> bool:
    return entry.failure.disconnected


def _with_sources(thread: Thread, history: History, rank: int) -> Thread:
    """A dump has no source text, and the files may be gone or edited. Lines that the rank reported are put back."""
    known = {(f.file, f.line): f for frames in history.ranks[rank].sites.values() for f in frames}
    frames, users = (tuple(known.get((f.file, f.line), f) for f in part) for part in (thread.frames, thread.users))
    return Thread(thread.name, frames, users)


def _log(files: tape.RankFiles) -> dict[str, Any]:
    if not files.log.exists():
        return {}
    with files.log.open("rb") as file:
        start = max(file.seek(0, 2) - trial.IN_MEMORY, 0)
        file.seek(start)
        return {"log": file.read().decode(errors="replace"), "log_file": str(files.log) if start else ""}


def _cut_short(rank: int, file: Path) -> Finding:
    message = f"{file.name} is cut short, so the end of what rank {rank} did is unknown."
    return Finding("undecided", "warning", message, f"Copy {file} again from where it was recorded.", ranks=(rank,))


def _missing(ranks: list[int], folder: Path) -> Finding:
    return Finding(
        "undecided",
        "warning",
        f"There is no record of {name_ranks(ranks)} in {folder.name}.",
        "Each node writes to its own disk. Copy every node's files into this one folder.",
        ranks=tuple(ranks),
    )
