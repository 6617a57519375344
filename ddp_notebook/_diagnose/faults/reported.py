"""Findings that were made elsewhere, and only need their place in the order."""

from ddp_notebook._diagnose.faults.base import Fault, Inquiry, Role
from ddp_notebook._findings import Finding


class LostNodes(Fault):
    role = Role.CAUSE

    def find(self, inquiry: Inquiry) -> list[Finding]:
        return list(inquiry.lost)


class FoundByRanks(Fault):
    def find(self, inquiry: Inquiry) -> list[Finding]:
        return self.history.found()
