"""What a guard is told: where to keep files, and what may happen to them."""

from typing import NamedTuple

from ddp_notebook._files.journal import Undoes


class GuardPlan(NamedTuple):
    store: str
    undoes: Undoes
    scratch: str  # the trial's own temporary folder
    machine: str = ""  # of those that may share the store
    refuses: bool = True  # a change that could not be undone, if it may have to be
    notes_connections: bool = False
    most_copied: int = 2 * 2**30  # bytes, of a file that is opened to be edited in place

    @property
    def is_strict(self) -> bool:
        return self.refuses and self.undoes != "never"
