"""How a running trial talks to whatever shows it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from ddp_notebook._results.trial import Trial


@dataclass(frozen=True)
class PdbAnswer:
    number: int  # of its prompt
    text: str


Request = Literal["stop", "stacks"] | PdbAnswer


@dataclass(frozen=True)
class Output:
    """A piece of a rank's log, as it was written: it may end mid-line, and hold `\\r` and ANSI codes."""

    rank: int
    text: str
    whole: Callable[[], bytes] = field(default=bytes, compare=False, repr=False)  # the log, whenever it is called


class View(Protocol):
    """Every method is called on the thread that called `trial`."""

    def update(self, snapshot: Trial, output: Sequence[Output]) -> None:
        """Called about ten times a second, with the output since the last call, in order of arrival.

        One snapshot serves for several calls, and its ranks have no `log`. `output` is not thinned: a view bounds
        what it draws.
        """

    def requests(self) -> Sequence[Request]:
        """What the user has asked for since the last call. It never blocks."""

    def close(self, result: Trial | None) -> None:
        """Called once, last. `result` is None when the trial raised."""
