"""Reads the dumps of torch's Flight Recorder, in which each rank lists its last collectives."""

import collections
import itertools
import json
import math
import pickle
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from ddp_notebook._diagnose.faults.left_waiting import Waited, Waiting
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import Finding, Location, name_ranks
from ddp_notebook._post_mortem import stacks
from ddp_notebook._post_mortem.job import MOST_RANKS, OutsideJob
from ddp_notebook._protocol.channels import Channel, runs_of
from ddp_notebook._protocol.events import Called
from ddp_notebook._protocol.terms import Terms

LARGEST_DUMP = 128 * 2**20
_KEPT_FINISHED, _MOST_FRAMES, _SHOWN_TENSORS = 64, 100, 3
_RANK_IN_NAME = re.compile(r"(\d+)\D*$")
_MESSAGE = re.compile(r"(send|recv) \d{1,9}(?:->|<-)(\d{1,9})")
_OF_ONE_SIZE = ("all_reduce", "broadcast", "reduce", "reduce_scatter", "all_gather")
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32", "Byte": "uint8"}
_ALL_AGREE = Finding(
    "undecided",
    "warning",
    "The ranks agree on every collective in these dumps, and none is left waiting in one.\nA dump holds only "
    "collectives, so it cannot show a crash, or a hang that all ranks share.",
    "Put the job's log in the same folder, and load that. If the job still runs, use `ddp-notebook attach PID`.",
)


class _DumpedFrame(msgspec.Struct, frozen=True):
    name: str
    filename: str
    line: int


class _DumpedEntry(msgspec.Struct):
    profiling_name: str
    process_group: tuple[str, str]
    collective_seq_id: int
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    time_created_ns: int = 0
    input_sizes: tuple[tuple[int, ...], ...] = ()
    input_dtypes: tuple[str, ...] = ()
    frames: list[Any] = []  # only those of the entries that are kept are read


class _DumpedGroup(msgspec.Struct):
    ranks: str | list[int] = "[]"


class _Dump(msgspec.Struct):
    entries: list[_DumpedEntry] = []
    pg_config: dict[str, _DumpedGroup] = {}


class _NamelessUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"it asks for {module[:60]}.{name[:60]}, and a dump holds only plain data")


@dataclass(frozen=True)
class _Entered:
    """What is kept of an entry. Equal ones are shared, since a loop repeats them on every rank."""

    name: str
    sizes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    frames: tuple[_DumpedFrame, ...]  # innermost first


@dataclass
class _Member:
    """One rank's part in one group."""

    calls: dict[int, _Entered] = field(default_factory=dict)
    last: int = 0
    unfinished: tuple[int, _Entered] | None = None  # its first, numbered 0 if it is a message
    shows_completion: bool = False  # gloo also retires a collective that has timed out


def read(job: OutsideJob, files: Sequence[Path], on_progress: Callable[[float], None]) -> None:
    dumps, by_rank = _Dumps(job), _by_rank(files)
    for index, (rank, file) in enumerate(by_rank.items()):
        on_progress(index / len(by_rank))
        try:
            dumps.take(rank, _decode(file))
        except (EOFError, json.JSONDecodeError):
            job.notes.append(f"{file.name} is cut short or damaged, so rank {rank} counts as one that left no dump.")
            job.size = max(job.size, rank + 1)
        except (
            pickle.UnpicklingError,
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            MemoryError,
            OverflowError,
            RecursionError,
        ) as error:
            raise WrongCall(
                f"{file} is damaged, or is no Flight Recorder dump: {error}. Move it out of the folder."
            ) from error
    if not dumps.ranks:
        raise WrongCall(f"{files[0]} is truncated or damaged, and no other dump is whole. Copy the dumps again.")
    dumps.tell()


def _by_rank(files: Sequence[Path]) -> dict[int, Path]:
    """A dump does not say whose it is: torch ends its name with the rank. Of two, the pickle has the stacks."""
    found: dict[int, Path] = {}
    for file in sorted(files, key=lambda file: (file.suffix == ".json", file.name)):
        if file.stat().st_size > LARGEST_DUMP:
            raise WrongCall(
                f"{file} is over a dump's limit of {LARGEST_DUMP // 2**20} MiB. Lower TORCH_FR_BUFFER_SIZE."
            )
        number = _RANK_IN_NAME.search(file.name)
        if not number or int(number[1]) >= MOST_RANKS:
            raise WrongCall(f"{file} does not say which rank wrote it. End its name with the rank, as in trace_3.")
        other = found.setdefault(int(number[1]), file)
        if other != file and (other.suffix == ".json") == (file.suffix == ".json"):
            raise WrongCall(f"{other} and {file} are both of rank {number[1]}. Keep one job's dumps in a folder.")
    return dict(sorted(found.items()))


def _decode(file: Path) -> _Dump:
    with file.open("rb") as raw:
        if raw.peek(1)[:1] != pickle.PROTO:
            return msgspec.convert(json.loads(raw.read()), _Dump)
        try:
            return msgspec.convert(_NamelessUnpickler(raw).load(), _Dump)
        except pickle.UnpicklingError as error:
            raise (error if raw.read(1) else EOFError()) from None


class _Dumps:
    def __init__(self, job: OutsideJob) -> None:
        self._job = job
        self.ranks: set[int] = set()
        self._groups: dict[str | None, dict[int, _Member]] = collections.defaultdict(dict)  # None is the default one
        self._listed: dict[str | None, list[int]] = {}
        self._shared: dict[_Entered, _Entered] = {}
        self._began: dict[tuple[str | None, int], int] = {}
        self._time = 0.0
        self._described: dict[int, tuple[tuple[Location, ...], dict[str, Any]]] = {}

    def take(self, rank: int, dump: _Dump) -> None:
        entries: dict[str | None, list[_DumpedEntry]] = collections.defaultdict(list)
        names: dict[str, str | None] = {"0": None}
        for entry in dump.entries:
            name, description = entry.process_group
            entries[names.setdefault(name, None if description == "default_pg" else name)].append(entry)
        for name, config in dump.pg_config.items():
            ranks = (
                msgspec.convert(json.loads(config.ranks), list[int]) if isinstance(config.ranks, str) else config.ranks
            )
            if not all(0 <= each < MOST_RANKS for each in ranks):
                raise ValueError("it lists a rank that no job has")
            self._job.size = max(self._job.size, max(ranks, default=-1) + 1)
            if name and ranks:  # gloo lists only its newest group, with no name
                self._listed[names.get(name, name)] = ranks
        for group, own in entries.items():
            self._groups[group][rank] = self._member(group, own)
        self.ranks.add(rank)
        self._job.add(rank)

    def _member(self, group: str | None, entries: list[_DumpedEntry]) -> _Member:
        is_gloo = entries[0].profiling_name.startswith("gloo")
        done = [entry.retired if is_gloo else entry.state == "completed" for entry in entries]
        # A GPU runs a group's work in order, and only the last of a batch of messages is ever marked.
        finished = max(itertools.compress(itertools.count(1), done), default=0)
        member = _Member(shows_completion=not is_gloo)
        member.last = max((entry.collective_seq_id for entry in entries), default=0)
        self._time = max(self._time, entries[-1].time_created_ns / 1e9)
        for entry in entries[max(0, finished - _KEPT_FINISHED) : finished + _KEPT_FINISHED]:
            if not entry.is_p2p:
                member.calls[entry.collective_seq_id] = self._entered(entry)
                self._began.setdefault((group, entry.collective_seq_id), entry.time_created_ns)
        if finished < len(entries):
            first = entries[finished]
            member.unfinished = 0 if first.is_p2p else first.collective_seq_id, self._entered(first)
        return member

    def _entered(self, entry: _DumpedEntry) -> _Entered:
        frames = msgspec.convert(entry.frames[:_MOST_FRAMES], tuple[_DumpedFrame, ...])
        entered = _Entered(entry.profiling_name.rpartition(":")[2], entry.input_sizes, entry.input_dtypes, frames)
        return self._shared.setdefault(entered, entered)

    def tell(self) -> None:
        job = self._job
        job.blank = job.blank or _ALL_AGREE
        if missing := set(range(job.size)) - self.ranks:
            job.notes.append(
                f"There is no dump of {name_ranks(missing)}. A rank that has died, or hangs badly, leaves none."
            )
        if not any(entered.frames for entered in self._shared):
            job.notes.append("These dumps hold no stacks, so no line is known. torch's pickled dumps have them.")
        channels = {group: self._channel(group) for group in self._groups}
        waits: dict[int, tuple[int, Waited]] = {}
        ends: dict[str | None, int] = {}
        for group, members in self._groups.items():
            ends[group] = self._add_waits(waits, channels[group], members)
        for group, number in sorted(self._began, key=lambda call_id: (self._began[call_id], call_id[1])):
            calls = {rank: each.calls[number] for rank, each in self._groups[group].items() if number in each.calls}
            if number <= ends[group]:
                told = [(rank, self._called(rank, channels[group], number, each)) for rank, each in calls.items()]
                job.events += told
                if len({(call.primitive, call.terms, call.shape) for _, call in told}) > 1:
                    break  # all that follows a mismatch is noise
        proven = {rank: wait for rank, (_, wait) in waits.items() if wait.how == "waited"}
        job.events += (proven or {rank: wait for rank, (_, wait) in waits.items()}).items()

    def _channel(self, group: str | None) -> Channel:
        members = self._listed.get(group) or self._groups[group]
        return self._job.world() if group is None else Channel("group", runs_of(members), group)

    def _add_waits(self, waits: dict[int, tuple[int, Waited]], channel: Channel, members: dict[int, _Member]) -> int:
        """Keeps each rank's earliest wait. Returns the number of the last collective that is worth showing."""
        lasts = {rank: members[rank].last if rank in members else 0 for rank in channel.members if rank in self.ranks}
        if any(rank not in members for rank in lasts) and min(min(m.calls, default=1) for m in members.values()) > 1:
            lasts = {rank: last for rank, last in lasts.items() if rank in members}  # its buffer has since filled up
        undumped = tuple(rank for rank in channel.members if rank not in self.ranks)
        absences: dict[int, tuple[int, ...]] = {}
        least, end = min(lasts.values(), default=0), 0
        for rank, member in members.items():
            how: Waiting = "waited"
            if member.unfinished:
                number, entered = member.unfinished
            elif member.shows_completion or not member.calls:
                continue
            elif max(member.calls) > least and (least in member.calls or least + 1 in member.calls):
                number = min(each for each in member.calls if each > least)  # some calls take a number and no entry
                entered = member.calls[number]
            elif undumped:
                (number, entered), how = max(member.calls.items(), key=lambda item: item[0]), "was last seen"
            else:
                continue
            if number not in absences:
                absences[number] = tuple(peer for peer, last in lasts.items() if last < number) or undumped
            absent = self._peer_of(entered, channel, members) if not number else absences[number]
            began = self._began.get((channel.group, number), 0) if how == "waited" else 2**63
            if rank not in waits or began < waits[rank][0]:
                waits[rank] = began, Waited(self._called(rank, channel, number, entered), how, absent)
            end = max(end, number)
        return end or max(member.last for member in members.values())

    def _peer_of(self, message: _Entered, channel: Channel, members: dict[int, _Member]) -> tuple[int, ...]:
        """Unless that peer has a message pending too, in which case the two may well match."""
        found = _MESSAGE.match(message.name)
        peers = channel.members[int(found[2]) :][:1] if found else ()
        own = [members[peer].unfinished for peer in peers if peer in members]
        is_matched = found and any(each and not each[0] and not each[1].name.startswith(found[1]) for each in own)
        return () if is_matched else peers

    def _called(self, rank: int, channel: Channel, number: int, entered: _Entered) -> Called:
        if id(entered) not in self._described:
            self._described[id(entered)] = self._describe(entered)
        users, fields = self._described[id(entered)]
        return Called(channel, number, site=self._job.site(rank, users), **fields)

    def _describe(self, entered: _Entered) -> tuple[tuple[Location, ...], dict[str, Any]]:
        places = (Location(frame.filename, frame.line, "", frame.name) for frame in reversed(entered.frames))
        thread = stacks.thread("main", places)
        name = stacks.primitive(entered.name.partition(" ")[0])
        dtypes = [_DTYPES.get(dtype, dtype.lower()) for dtype in entered.dtypes]
        shown = [f"{dtype}{list(size)}" for dtype, size in zip(dtypes, entered.sizes, strict=False)]
        is_compared = name in _OF_ONE_SIZE and not entered.name.endswith(("_v", "_oop"))
        terms = Terms(tuple(sorted(set(dtypes))), sum(map(math.prod, entered.sizes))) if is_compared else Terms()
        return tuple(stacks.with_source(frame, self._time) for frame in thread.users), {
            "operation": name,
            "primitive": name,
            "tensors": ", ".join(shown[:_SHOWN_TENSORS]) + ", ..." * (len(shown) > _SHOWN_TENSORS),
            "terms": terms,
            "origin": stacks.origin_of(thread.frames),
        }
