"""What a smoke test lived through, and where it cut the ranks' loaders."""

from collections.abc import Callable

from ddp_notebook._findings import Location
from ddp_notebook._protocol.events import Event
from ddp_notebook._results.trial import STAGES, Stage

Loop = tuple[Location, ...]


class Lived(Event, tag="Lived", frozen=True):
    stage: Stage


class PassBegan(Event, tag="PassBegan", frozen=True):
    site: int


class PassCut(Event, tag="PassCut", frozen=True):
    """The end of a pass over a loader that the ranks must leave together, since it trains or has collectives."""

    site: int
    steps: int


class Cycled(Event, tag="Cycled", frozen=True):
    """The loop goes by steps, and only starts its loader again when that runs out."""


class Covered(Event, tag="Covered", frozen=True):
    """The user's collectives, saves and loads."""

    ran: tuple[Location, ...]
    missed: tuple[Location, ...]


class Life:
    def __init__(self, size: int) -> None:
        self.is_cycled = False
        self._stages: set[Stage] = set()
        self._size = size
        self._began: dict[Loop, set[int]] = {}  # the ranks that have read a loader there
        self._cut_at: dict[Loop, dict[int, int]] = {}  # by rank, the step at which it was first cut
        self._ran: set[Location] = set()
        self._missed: set[Location] = set()

    def add(self, rank: int, event: Event, at: Callable[[int], Loop]) -> None:
        match event:
            case Lived():
                self._stages.add(event.stage)
            case PassBegan():
                self._began.setdefault(at(event.site), set()).add(rank)
            case PassCut():
                self._cut_at.setdefault(at(event.site), {}).setdefault(rank, event.steps)
            case Cycled():
                self.is_cycled = True
            case Covered():
                self._ran.update(event.ran)
                self._missed.update(event.missed)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in STAGES if stage in self._stages)

    @property
    def unreached(self) -> tuple[Location, ...]:
        return tuple(sorted(self._missed - self._ran, key=lambda place: (place.file, place.line)))

    @property
    def has_cut_ranks_apart(self) -> bool:
        """Whether a pass was cut on one rank, and not at the same point on another, as on one that has no loader."""
        return any(
            len(self._began.get(loop, ())) < self._size or len(set(steps.values())) > 1
            for loop, steps in self._cut_at.items()
        )
