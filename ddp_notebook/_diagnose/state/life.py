"""What a smoke test lived through, and where it cut the ranks' loaders."""

from ddp_notebook._findings import Location
from ddp_notebook._protocol.events import Event
from ddp_notebook._results.trial import STAGES, Stage


class Lived(Event, tag="Lived", frozen=True):
    stage: Stage


class PassEnded(Event, tag="PassEnded", frozen=True):
    """A pass over a loader that the ranks must end together, since it trains or has collectives."""

    is_cut: bool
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
        self._passes: list[list[PassEnded]] = [[] for _ in range(size)]
        self._ran: set[Location] = set()
        self._missed: set[Location] = set()

    def add(self, rank: int, event: Event) -> None:
        match event:
            case Lived():
                self._stages.add(event.stage)
            case PassEnded():
                self._passes[rank].append(event)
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
        for number in range(max(map(len, self._passes))):
            ends = [own[number] for own in self._passes if number < len(own)]
            if (steps := {end.steps for end in ends if end.is_cut}) and (
                len(steps) > 1 or len(ends) < len(self._passes)
            ):
                return True
        return False
