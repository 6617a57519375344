"""`broken-tie`: parameters that were one, and that torch separated before training."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.suspicions import Suspected, Suspicion
from ddp_notebook._findings import Location, Severity


class BrokenTie(Suspicion):
    kind = "broken-tie"
    signs = ("untied",)

    def word(self, event: Suspected, frames: tuple[Location, ...]) -> tuple[Severity, str, str]:
        first, *others = event.names
        where = (
            f"\nThey were separated{wording.at(frames)}.{wording.quote(frames)}" if event.sites[0] and frames else ""
        )
        return (
            "error",
            f"{event.listing} were one tied parameter, and are now trained apart.{where}",
            "to_empty, a load with assign=True and a tensor-parallel plan give each name a parameter of its own. Tie "
            f"them again after that, before the model is wrapped and the optimizer is built: assign {first} to "
            f"{others[0]}, or call a Hugging Face model's tie_weights(). Give tied layers to one call of fully_shard.",
        )
