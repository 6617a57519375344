"""A new fault is its record, its probe, and a line in a list."""

import pytest
from trials import only, run

from ddp_notebook import _diagnose
from ddp_notebook._diagnose.faults import FAULTS
from ddp_notebook._diagnose.faults.base import Fault, Role
from ddp_notebook._findings import Finding
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Event


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_yields_only_to_earlier_ones(fault):
    assert set(fault.yields_to) <= set(FAULTS[: FAULTS.index(fault)])


class Overheated(Event, tag="OverheatedInATest", frozen=True):
    degrees: int


class Overheating(Fault):
    role = Role.LAST_RESORT
    hears = (Overheated,)

    def __init__(self, history):
        super().__init__(history)
        self._ranks = []

    def hear(self, rank, event):
        self._ranks += [rank] * (event.degrees > 90)

    def find(self, inquiry):
        return [Finding("overheating", "error", "Too hot.", "Cool it.", ranks=tuple(self._ranks))] * bool(self._ranks)


def test_a_listed_fault_hears_its_own_events_and_keeps_its_place(monkeypatch):
    def job(crashes, rank):
        class Overheated(Event, tag="OverheatedInATest"):
            degrees: int

        outbox.send(Overheated(90 + rank))
        assert not crashes

    monkeypatch.setattr(_diagnose, "FAULTS", (*FAULTS, Overheating))
    assert only(run(job, False), "overheating").ranks == (1,)
    only(run(job, True), "exception")
