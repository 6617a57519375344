"""`lost-gradient`: a tensor that reaches the loss only through a collective that has no gradient."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.suspicions import Suspected, Suspicion
from ddp_notebook._findings import Location, Severity


class LostGradient(Suspicion):
    kind = "lost-gradient"
    signs = ("ungathered",)

    def word(self, event: Suspected, frames: tuple[Location, ...]) -> tuple[Severity, str, str]:
        if event.others == ("partly",):
            return (
                "warning",
                f"A tensor reaches the loss through {event.names[0]} as well as directly{wording.at(frames)}."
                f"{wording.quote(frames)}\nThe gathered copy has no gradient, so that part teaches nothing.",
                "Use torch.distributed.nn.functional.all_gather, which has one. If the gathered copy is meant to be "
                "a constant it is fine, and gathering tensor.detach() says so.",
            )
        return (
            "error" if event.others else "warning",
            f"A tensor reaches the loss only through {event.names[0]}{wording.at(frames)}.{wording.quote(frames)}\n"
            "That has no gradient, so the loss teaches nothing to the layers that made the tensor.",
            "Use the collective of the same name in torch.distributed.nn.functional, which has one. After an "
            "all_gather, you can also put the rank's own tensor back in its place among the parts. If no gradient is "
            "meant to flow it is fine, and tensor.detach() says so.",
        )
