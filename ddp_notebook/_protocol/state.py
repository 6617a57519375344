"""The state that ranks start from: random generators, logging, warning filters and torch's switches."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class States:
    """Each is empty for a library that is not seeded."""

    torch: str = ""
    torch_seed: int | None = None
    numpy: str = ""
    python: str = ""


@dataclass(frozen=True)
class Start:
    entropy: int = 0  # from which, with its rank, each rank seeds the libraries that `states` leaves out
    states: States = States()
    number: int | None = None  # in place of those, it seeds every library of every rank


@dataclass(frozen=True)
class Filter:
    action: str
    message: str
    category: str  # by its module and name
    module: str
    line: int


@dataclass(frozen=True)
class Console:
    """A handler that prints a logger's records, as `logging.basicConfig` adds."""

    logger: str
    level: int
    layout: str
    date_layout: str | None


@dataclass(frozen=True)
class Settings:
    levels: Mapping[str, int] = field(default_factory=dict)
    disabled_up_to: int = 0
    consoles: tuple[Console, ...] = ()
    filters: tuple[Filter, ...] = ()
    torch: Mapping[str, str] = field(default_factory=dict)  # each value as JSON
