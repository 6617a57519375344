"""What a source has shown of a job."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ddp_notebook._diagnose.faults.left_waiting import Waited, Waiting
from ddp_notebook._findings import Finding, Location
from ddp_notebook._post_mortem import stacks
from ddp_notebook._protocol.channels import Channel
from ddp_notebook._protocol.events import Called, Event, Site, Thread

MOST_RANKS = 100_000


@dataclass
class OutsideJob:
    title: str
    sources: list[str] = field(default_factory=list)  # what was read
    size: int = 0
    heard: set[int] = field(default_factory=set)  # the ranks of which the source holds anything
    events: list[tuple[int, Event]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # causes that belong to no known rank
    blank: Finding | None = None  # what to say if nothing is found
    oom_kill: str = ""  # the line in which the system owns up to one
    notes: list[str] = field(default_factory=list)
    logs: dict[int, str] = field(default_factory=dict)
    nodes: dict[int, str] = field(default_factory=dict)
    script: str = ""
    is_running: bool = False
    _sites: dict[tuple[int, tuple[Location, ...]], int] = field(default_factory=dict)

    def add(self, rank: int, *events: Event) -> None:
        self.heard.add(rank)
        self.size = max(self.size, rank + 1)
        self.events += [(rank, event) for event in events]

    def site(self, rank: int, frames: Sequence[Location]) -> int:
        """`frames` are the user's own, outermost first."""
        key = rank, tuple(frames)
        if key not in self._sites:
            self._sites[key] = len(self._sites) + 1
            self.add(rank, Site(self._sites[key], key[1]))
            self.script = self.script or next((frame.file for frame in frames), "")
        return self._sites[key]

    def world(self) -> Channel:
        return Channel("group", ((0, max(self.size, 1) - 1),))

    def add_wait_in(
        self, rank: int, thread: Thread, how: Waiting, operation: str = "", absent: tuple[int, ...] | None = None
    ) -> None:
        """For a wait that only a stack shows."""
        operation = operation or stacks.collective_in(thread.frames)
        site, origin = self.site(rank, thread.users), stacks.origin_of(thread.frames)
        call = Called(self.world(), 0, operation, stacks.primitive(operation), site, origin=origin)
        self.add(rank, Waited(call, how, absent))
