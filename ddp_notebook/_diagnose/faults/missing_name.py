"""`undecided`: the trial could not go on without a private name that this version of a library lacks."""

from ddp_notebook._diagnose.faults.base import Collecting, Inquiry, Role
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.events import Event


class Unsupported(Event, tag="Unsupported", frozen=True):
    why: str


class UnsupportedVersion(Collecting[Unsupported]):
    role = Role.REFUSAL
    hears = (Unsupported,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        ranks = tuple(rank for rank, heard in enumerate(self.heard) if heard)
        if not ranks:
            return []
        fix = "This is no fault of your code. Upgrade ddp_notebook, or try an older version of that library."
        message = f"The trial ended early: {self.heard[ranks[0]][0].why}."
        return [Finding("undecided", "warning", message, fix, ranks=ranks)]
