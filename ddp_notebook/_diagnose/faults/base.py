"""The record of a fault: what it keeps of the ranks' events, its rule, its precedence and its reproduction."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Generic, TypeVar, cast

from ddp_notebook._diagnose.state.desync import Desync
from ddp_notebook._diagnose.state.history import MAX_KEPT, History
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.events import Event
from ddp_notebook._results.trial import Outcome

E = TypeVar("E", bound=Event)
F = TypeVar("F", bound="Fault")


class Role(enum.Enum):
    REFUSAL = "If it is found, nothing else is looked for"
    CAUSE = "It explains how the trial ended"
    LAST_RESORT = "It explains how the trial ended, if no earlier fault has"
    ASIDE = "It holds however the trial ended"


@dataclass(frozen=True)
class Replay:
    """How a finding shows under plain torch, for a reproduction."""

    sign: str = ""  # a pattern in the ranks' output; by default, an AssertionError that starts with the kind
    shows_its_line: bool = False  # that output points at one of the finding's lines


class Fault:
    """One instance serves one trial. Its state must not grow with the length of the run."""

    role = Role.ASIDE
    yields_to: tuple[type["Fault"], ...] = ()  # earlier faults, of which it would only be a consequence
    hears: tuple[type[Event], ...] = ()
    replays: Mapping[str, Replay] = MappingProxyType({})  # by the finding's kind

    def __init__(self, history: History) -> None:
        self.history = history

    def hear(self, rank: int, event: Any) -> None:
        """Called with each event of a type that it `hears`."""

    def go_on_from(self, earlier: Any, *, was_told: bool) -> None:
        """Takes over, from the instance of live ranks' last cell, what the ranks will not say again."""

    def find(self, inquiry: "Inquiry") -> list[Finding]:
        raise NotImplementedError


class Collecting(Fault, Generic[E]):
    """A fault that needs no more than each rank's first events."""

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self.heard: list[list[E]] = [[] for _ in history.ranks]

    def hear(self, rank: int, event: E) -> None:
        if len(self.heard[rank]) < MAX_KEPT:
            self.heard[rank].append(event)


@dataclass
class Inquiry:
    """One diagnosis, as it passes down the list of faults."""

    faults: Mapping[type[Fault], Fault]
    outcome: Outcome
    desync: Desync | None
    lost: Sequence[Finding]  # machines that vanished, of which the ranks' events can only show the effects
    explained: frozenset[int]  # the ranks whose failure follows from a fault that is reported otherwise
    found: dict[type[Fault], list[Finding]] = field(default_factory=dict)

    def has_ended_well(self, history: History) -> bool:
        has_a_reason = any(finding.severity == "error" or finding.kind == "undecided" for finding in history.found())
        return self.outcome == "finished" and not has_a_reason

    def is_cut_short(self, history: History) -> bool:
        """Whether the training had more to do, as under `steps`."""
        return self.outcome != "finished" or bool(history.asked.steps)

    def state_of(self, fault: type[F]) -> F:
        return cast(F, self.faults[fault])

    @property
    def endings(self) -> list[Finding]:
        return [finding for fault, found in self.found.items() if fault.role is not Role.ASIDE for finding in found]

    def is_ruled_out(self, fault: Fault) -> bool:
        if not any(self.found.values()):
            return False
        earlier = [kind for kind, found in self.found.items() if found]
        return (fault.role is Role.LAST_RESORT and bool(self.endings)) or any(
            kind.role is Role.REFUSAL or kind in fault.yields_to for kind in earlier
        )
