"""What the kernel and a live rank tell each other of a cell."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ddp_notebook._files.journal import Undoes
from ddp_notebook._protocol.events import Event


@dataclass(frozen=True)
class VariableChanges:
    """What has become of the notebook's variables since a rank last got them, or set its own."""

    bound: tuple[str, ...] = ()  # anew, or else the rank lacks them
    updated: tuple[str, ...] = ()  # in place, and small enough to be sent again
    diverged: tuple[str, ...] = ()  # in place, and not sent


@dataclass(frozen=True)
class CellCommand:
    """Asks a live rank to run a cell, or to make the default group anew."""

    name: str = ""
    text: str = ""  # as it was typed
    has_a_magic: bool = False  # on its first line
    changes: VariableChanges = VariableChanges()
    payload: str = ""  # the file with the notebook's variables, if any are sent
    first_token: int = 0  # for the objects in it
    cells: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # from which their code comes
    submodules: tuple[str, ...] = ()  # that the cell reaches through the notebook's packages
    edited: Mapping[str, str] = field(default_factory=dict)  # the new text of modules that are to be reloaded
    store: str = ""
    undoes: Undoes = "never"
    generation: int = 0  # of the default group, when it is to be made anew


@dataclass(frozen=True)
class Stale:
    """A variable, or a part of one, that the ranks must see to once they have a new default group."""

    path: str
    kind: str = ""  # of what holds an old group, and must be made anew
    rewrap: str = ""  # or else the statement that does so, for a plain DDP wrapper
    state: str = ""  # stands for a wrapper's gradients, or the state of what trains it, to hold against other ranks'


class CellDone(Event, tag="CellDone", frozen=True):
    """A live rank has done what it was asked."""

    code: int  # with which a trial's rank would have exited
    names: tuple[str, ...] = ()  # of all its variables
    assigned: tuple[str, ...] = ()  # by the cell
    dropped: tuple[int, ...] = ()  # the tokens of objects that it has freed
    imported: Mapping[str, str] = {}  # the files of the user's modules that are new to it
    is_cut_off: bool = False  # its groups' connections were broken, to end a wait
    has_written: bool = False
    has_received: bool = False  # the whole payload
    stale: tuple[Stale, ...] = ()


class Shown(Event, tag="Shown", frozen=True):
    """A plot or a rich value, by MIME type."""

    bundle: Mapping[str, str]
