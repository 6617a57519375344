"""`stale-gradient`: gradients that a step has used, and to which the next backward pass adds."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.stale_optimizer import StaleOptimizer
from ddp_notebook._diagnose.faults.suspicions import Suspected, Suspicion
from ddp_notebook._findings import Location, Severity


class StaleGradient(Suspicion):
    kind = "stale-gradient"
    signs = ("uncleared",)
    yields_to = (StaleOptimizer,)

    def word(self, event: Suspected, frames: tuple[Location, ...]) -> tuple[Severity, str, str]:
        return (
            "warning",
            f"The gradients of {event.listing} are not cleared after the step{wording.at(frames)}."
            f"{wording.quote(frames)}\nEach backward pass adds to them, so every step applies all earlier ones again.",
            f"Call zero_grad() on this {event.others[0]} once for each step: after the step, or before the first "
            "backward pass of the next. A model's own zero_grad() leaves out parameters that are not its own.",
        )
