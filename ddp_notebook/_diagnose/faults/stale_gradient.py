"""`stale-gradient`: gradients from an earlier step, or for another optimizer, to which a backward pass adds."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.stale_optimizer import StaleOptimizer
from ddp_notebook._diagnose.faults.suspicions import Suspected, Suspicion
from ddp_notebook._findings import Location, Severity


class StaleGradient(Suspicion):
    kind = "stale-gradient"
    signs = ("uncleared", "leaked")
    yields_to = (StaleOptimizer,)

    def word(self, event: Suspected, frames: tuple[Location, ...]) -> tuple[Severity, str, str]:
        if event.sign == "leaked":
            return (
                "warning",
                f"The backward pass for one optimizer{wording.at(frames)} also leaves gradients on another's "
                f"parameters, such as {event.names[0]}.{wording.quote(frames)}\nNothing clears them before that "
                "optimizer's own backward pass, so its step follows both losses. In a GAN, the critic then learns to "
                "help the generator.",
                "Call each optimizer's zero_grad() just before its own backward pass, and not only after its step. "
                "If it is meant to follow both losses, nothing is wrong.",
            )
        return (
            "warning",
            f"The gradients of {event.listing} are not cleared after the step{wording.at(frames)}."
            f"{wording.quote(frames)}\nEach backward pass adds to them, so every step applies all earlier ones again.",
            f"Call zero_grad() on this {event.others[0]} once for each step: after the step, or before the first "
            "backward pass of the next. A model's own zero_grad() leaves out parameters that are not its own.",
        )
