"""`file-race`: two ranks at one file, one of them writing, with nothing between them to put them in order."""

import itertools
import os
import zlib
from collections.abc import Iterator
from typing import Literal

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.events import Event

_MOST_TOLD = 3


class Accessed(Event, tag="Accessed", frozen=True):
    """A rank reports a bounded number of these."""

    host: str
    path: str
    how: Literal["read", "write", "lock"]
    after: tuple[int, int]  # this many collectives of the default group, and of all groups
    site: int
    is_bookkeeping: bool = False  # a library did it before there was a group, as launchers save their settings
    claims: tuple[str, ...] = ()  # files and folders that it had just made, which are locks if it removes them again
    seen: tuple[str, ...] = ()  # new files of others' that it had found since the last collective


class AccessedInBulk(Event, tag="AccessedInBulk", frozen=True):
    """Sums up accesses that were not reported: those past the limit, and those of other threads."""

    host: str
    kind: str  # as `kind_of` gives it, or one file's path
    how: Literal["read", "write"]
    first: int  # this many collectives of the default group came before the first, and before the last
    last: int
    paths: frozenset[int] | None  # their checksums; None if there were too many

    def may_race_with(self, other: "AccessedInBulk") -> bool:
        if "write" not in (self.how, other.how) or self.last < other.first or other.last < self.first:
            return False
        return self.paths is None or other.paths is None or not self.paths.isdisjoint(other.paths)


def kind_of(path: str) -> str:
    """Stands for all the files in its folder that have its extension."""
    return os.path.join(os.path.dirname(path), "*" + os.path.splitext(path)[1])


def checksum(path: str) -> int:
    return zlib.crc32(os.fsencode(path))


class FileRace(Fault):
    hears = (Accessed, AccessedInBulk)

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._together: dict[tuple[str, str, tuple[int, int]], dict[int, Accessed]] = {}
        self._locks: set[str] = set()
        self._in_bulk: dict[tuple[str, str], list[tuple[int, AccessedInBulk]]] = {}

    def hear(self, rank: int, event: Accessed | AccessedInBulk) -> None:
        if isinstance(event, AccessedInBulk):
            self._in_bulk.setdefault((event.host, event.kind), []).append((rank, event))
        elif event.how == "lock":
            self._locks.add(event.path)
        elif not self.history.ranks[rank].has_reached_limit:
            by_rank = self._together.setdefault((event.host, event.path, event.after), {})
            if rank not in by_rank or (event.how, by_rank[rank].how) == ("write", "read"):
                by_rank[rank] = event

    def find(self, inquiry: Inquiry) -> list[Finding]:
        if kind := next(self._in_doubt(), None):
            note = (
                f"Several ranks may have had {kind} open at once, while one was writing. That was in another "
                "thread, or among more files than are followed, so it is not known whether they raced."
            )
            self.history.notes[note] = self.history.unwatched[note] = None
        found: dict[object, Finding] = {}
        for (_, path, _), by_rank in self._together.items():
            if all(event.how == "write" and event.is_bookkeeping for event in by_rank.values()):
                continue
            if len({event.seen for event in by_rank.values()}) > 1:  # one waited for a file that the other made
                continue
            locks = {path, *set.intersection(*(set(event.claims) for event in by_rank.values()))}
            if len(by_rank) > 1 and self._locks.isdisjoint(locks) and any(e.how == "write" for e in by_rank.values()):
                finding = self._finding(path, dict(sorted(by_rank.items())))
                if finding.severity == "error" or not (finding.locations[:1] in found or self._is_per_node(by_rank)):
                    found[finding.locations[:1]] = finding
        return list(found.values())[:_MOST_TOLD]

    def _is_per_node(self, by_rank: dict[int, Accessed]) -> bool:
        """Whether each pretend node only has a copy of its own made, which on real ones may go to another disk."""
        per_node = len(self.history.ranks) // self.history.asked.played_nodes
        is_one_each = len({rank // per_node for rank in by_rank}) == len(by_rank)
        return is_one_each and all(event.how == "write" for event in by_rank.values())

    def _in_doubt(self) -> Iterator[str]:
        """The kinds of file for which what one rank did not report may have met what another did."""
        every = {key: list(events) for key, events in self._in_bulk.items()}
        for (host, path, (after, _)), by_rank in self._together.items() if every else ():
            for key in every.keys() & {(host, path), (host, kind_of(path))}:
                hows = {rank: event.how for rank, event in by_rank.items() if event.how != "lock"}
                paths = frozenset([checksum(path)])
                every[key] += [(rank, AccessedInBulk(*key, how, after, after, paths)) for rank, how in hows.items()]
        for key, events in self._in_bulk.items():
            for (rank, one), (peer, other) in itertools.product(events, every[key]):
                if rank != peer and one.may_race_with(other) and key[1] not in self._locks:
                    yield key[1]

    def _finding(self, path: str, by_rank: dict[int, Accessed]) -> Finding:
        records, name = self.history.ranks, os.path.basename(path)
        writers = [rank for rank, event in by_rank.items() if event.how == "write"]
        readers = [rank for rank in by_rank if rank not in writers]
        stacks = {rank: records[rank].at(event.site) for rank, event in by_rank.items()}
        if len(writers) > 1:
            frames = stacks[writers[0]]
            what = f"{wording.sentence(name_ranks(writers))} write {name} together{wording.at(frames)}."
            what += wording.quote(frames)
            fix = (
                "Let only rank 0 write it, and call dist.barrier() on every rank before any reads it. Or put the rank "
                "in the file's name. It is fine if nobody needs the file."
            )
        else:
            frames = stacks[readers[0]]
            what = f"{wording.sentence(wording.subject(readers, 'reads', 'read'))} {name}{wording.at(frames)}, while "
            what += f"rank {writers[0]} writes it{wording.at(stacks[writers[0]])}.{wording.quote(frames)}"
            fix = "Call dist.barrier() on every rank, between the write and the read."
        has_struck = any(
            (failure := records[rank].failure) and not failure.disconnected and failure.frames[-1:] == stack[:1]
            for rank, stack in stacks.items()
        )
        return Finding(
            "file-race",
            "error" if has_struck else "warning",
            f"{what}\nNo collective or lock puts them in order, so it is up to chance whether {path} is whole.",
            fix,
            ranks=tuple(by_rank),
            locations=wording.locations([frames, *stacks.values()]),
        )
