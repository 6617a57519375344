"""`misused-collective`: a call that every rank makes alike, and that silently gives wrong numbers."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.exceptions import Exceptions
from ddp_notebook._diagnose.faults.suspicions import Suspected, Suspicion
from ddp_notebook._findings import Location, Severity


class MisusedCollective(Suspicion):
    kind = "misused-collective"
    signs = ("aliased", "gaps", "unawaited")
    yields_to = (Exceptions,)

    def word(self, event: Suspected, frames: tuple[Location, ...]) -> tuple[Severity, str, str]:
        where = f"{wording.at(frames)}.{wording.quote(frames)}"
        if event.sign == "aliased":
            return (
                "error",
                f"The outputs of {event.listing} are one and the same tensor{where}\nEach rank's part overwrites the "
                "one before, so only one of them is left.",
                "[tensor] * world_size repeats one tensor. Make one for each rank:\n"
                "    parts = [torch.empty_like(tensor) for _ in range(world_size)]",
            )
        if event.sign == "gaps":
            return (
                "error",
                f"The tensor given to {event.listing} is not contiguous{where}\ngloo reads and writes its memory as "
                "if it had no gaps, which mixes in the elements between. NCCL refuses such a tensor.",
                "Give it tensor.contiguous(), and copy the result back if the original needs it.",
            )
        return (
            "warning",
            f"Nothing waits for the asynchronous {event.listing}{where}\nThe optimizer "
            "stepped while it could still be running.",
            "Leave out async_op=True, or keep the handle and call its wait() before the tensor is used. If "
            "torch.cuda.synchronize() comes first, it is fine.",
        )
