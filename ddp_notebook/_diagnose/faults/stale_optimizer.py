"""`stale-optimizer`: parameters that get gradients, and that no step changes."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.suspicions import Suspected, Suspicion
from ddp_notebook._findings import Location, Severity


class StaleOptimizer(Suspicion):
    kind = "stale-optimizer"
    signs = ("idle optimizer", "outdated optimizer", "unheld")

    def word(self, event: Suspected, frames: tuple[Location, ...]) -> tuple[Severity, str, str]:
        where = f"{wording.at(frames)}.{wording.quote(frames)}"
        if event.sign == "idle optimizer":
            return (
                "error",
                f"{event.others[0]} holds parameters that the model no longer uses{where}\n"
                f"Those that get the gradients are in no optimizer, and never change: {event.listing}.",
                "Build the optimizer last: after fully_shard, parallelize_module, to_empty, a load with assign=True, "
                "and anything else that replaces a layer or the model.",
            )
        if event.sign == "outdated optimizer":
            return (
                "error",
                f"{event.others[0]} was built before a layer was replaced{where}\nIt still holds the old one, which no "
                f"model uses. The new one gets the gradients, is in no optimizer, and never changes: {event.listing}.",
                "Build the optimizer after the last layer was replaced.",
            )
        return (
            "warning",
            f"No optimizer holds {event.listing}, so the step leaves {'them' if event.count > 1 else 'it'} unchanged"
            f"{where}\nGradients are computed all the same, and never used.",
            "Give them to the optimizer, and build that after the last layer was added or unfrozen. If they are meant "
            "to stay fixed it is fine, as for a teacher, and requires_grad_(False) saves the work.",
        )
