"""`lost-gradient`: a tensor that reaches the loss only through a collective that has no gradient."""

from typing import Literal

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Inquiry
from ddp_notebook._diagnose.faults.suspicions import Suspected, Suspicion
from ddp_notebook._findings import Finding, Location, Severity, name_ranks
from ddp_notebook._protocol.events import Event

_DIFFERENTIABLE = "Use the collective of the same name in torch.distributed.nn.functional, which has one."
_FINE = "If no gradient is meant to flow it is fine, and tensor.detach() says so."


class HandedOut(Event, tag="HandedOut", frozen=True):
    """What became of a broadcast or a scatter, on one rank."""

    members: tuple[int, ...]
    number: int  # among the group's
    # The root gave a tensor with a graph, or that got a gradient. A receiver's loss depends on its copy, which takes no
    # gradient; with "shared", it runs a part of the root's own pass, and so the root may have the whole gradient.
    what: Literal["sent", "reached", "used", "shared"]
    name: str = ""
    site: int = 0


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
            f"{_DIFFERENTIABLE} After an all_gather, you can also put the rank's own tensor back in its place among "
            f"the parts. {_FINE}",
        )


class LostInBroadcast(Collecting[HandedOut]):
    """Only a warning: a teacher on one rank may be run with gradients on, and need none."""

    hears = (HandedOut,)
    yields_to = (LostGradient,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        calls: dict[object, dict[str, dict[int, HandedOut]]] = {}
        for rank, heard in enumerate(self.heard):
            for event in heard:
                calls.setdefault((event.members, event.number), {}).setdefault(event.what, {})[rank] = event
        for ends in calls.values():
            is_reached = "reached" in ends or inquiry.outcome != "finished"
            users = sorted(ends.get("used", {}) | ({} if is_reached else ends.get("shared", {})))
            for root, sent in ends.get("sent", {}).items() if users else ():
                frames = self.history.ranks[root].at(sent.site)
                message = (
                    f"A tensor from rank {root} reaches the loss of {name_ranks(users)} through {sent.name}"
                    f"{wording.at(frames)}.{wording.quote(frames)}\nThat has no gradient, so their loss teaches "
                    f"nothing to the layers that made the tensor on rank {root}."
                )
                ranks, places = tuple(sorted({root, *users})), wording.locations([frames])
                return [Finding("lost-gradient", "warning", message, f"{_DIFFERENTIABLE} {_FINE}", (), ranks, places)]
        return []
