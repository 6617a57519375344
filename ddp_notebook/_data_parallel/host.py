"""How code in this package reports to the process that runs it."""

from typing import Protocol

from ddp_notebook._findings import Finding


class Host(Protocol):
    def found(self, finding: Finding) -> None: ...

    def note(self, text: str) -> None: ...

    def write(self, replica: int, text: str) -> None:
        """Add to a replica's log. On real GPUs it is called from each replica's own thread."""
