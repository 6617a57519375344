"""What the kernel and a live rank tell each other of a cell."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ddp_notebook._protocol.events import Event


@dataclass(frozen=True)
class Order:
    """Asks a live rank to run a cell, or to make the default group anew."""

    name: str = ""
    text: str = ""  # as it was typed
    has_a_magic: bool = False  # on its first line
    parcel: str = ""  # the file with the notebook's variables, if any are sent
    first_token: int = 0  # for the objects in it
    cells: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # from which their code comes
    store: str = ""
    is_strict: bool = False
    generation: int = 0  # of the default group, when it is to be made anew


class Rested(Event, tag="Rested", frozen=True):
    """A live rank has done what it was asked."""

    code: int  # with which a trial's rank would have exited
    own: tuple[str, ...] = ()  # the variables that it has set itself
    borrowed: tuple[str, ...] = ()  # those that are still as they came from the notebook
    dropped: tuple[int, ...] = ()  # the tokens of objects that it has freed
    is_cut_off: bool = False  # its groups' connections were broken, to end a wait
    has_written: bool = False
    has_received: bool = False  # the whole parcel
    stale: tuple[tuple[str, str], ...] = ()  # after a new group, the variables that hold an old one, and their kinds


class Shown(Event, tag="Shown", frozen=True):
    """A plot or a rich value, by MIME type."""

    bundle: Mapping[str, str]
    is_the_value: bool = False
