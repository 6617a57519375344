"""`ignored-no-sync`: gradients that DDP averages although the backward pass runs under `no_sync`."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.suspicions import Suspected, Suspicion
from ddp_notebook._findings import Location, Severity


class IgnoredNoSync(Suspicion):
    kind = "ignored-no-sync"
    signs = ("synced",)

    def word(self, event: Suspected, frames: tuple[Location, ...]) -> tuple[Severity, str, str]:
        return (
            "warning",
            f"no_sync() has no effect on the backward pass{wording.at(frames)}.{wording.quote(frames)}\n"
            "DDP decides in the forward pass whether to average the gradients, and that ran outside no_sync().",
            "Put the forward pass inside it too:\n    with model.no_sync():\n        model(batch).mean().backward()\n"
            "If you only accumulate gradients, the numbers are right, and the extra averaging costs time.",
        )
