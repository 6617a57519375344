"""The metrics that frameworks go by."""

from typing import Any, Literal

from ddp_notebook._frameworks import FRAMEWORKS
from ddp_notebook._frameworks.base import Decisions
from ddp_notebook._taps.listeners import Signal, Tap


class MetricTap(Tap):
    name = "metric"

    def __init__(self) -> None:
        self.logged: Signal[[str, bool]] = Signal(self)
        self.steered: Signal[[str]] = Signal(self)
        self.decided: Signal[[Literal["checkpoint", "schedule", "stop"], str, Any, str]] = Signal(self)

    def install(self) -> None:
        for framework in FRAMEWORKS:
            framework.tell_of_decisions(Decisions(self.logged.send, self.steered.send, self.decided.send))


metrics = MetricTap()
