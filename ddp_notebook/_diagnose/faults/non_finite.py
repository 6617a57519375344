"""`non-finite`: the rank on which a NaN or an infinity arose, before a collective gave it to every rank."""

import collections
import re
from dataclasses import dataclass
from typing import Literal

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry
from ddp_notebook._diagnose.state.history import MAX_KEPT, History
from ddp_notebook._findings import Finding, Location, name_ranks
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Event

_ABOUT_NUMBERS = re.compile(r"\bnan\b|\binf\b|finite", re.IGNORECASE)
_FIXES = {
    "skipped": "A lower scale cannot mend a loss that is not finite. Look there for a division by zero, an overflow, "
    "or the log or root of a value that is not positive.",
    "input": "The batch itself holds NaN. Clean or skip such samples in the data set.",
    "gradient": "Look there for a division by zero, as by a count of valid labels, an overflow, or the log or root "
    "of a value that is not positive. torch.autograd.set_detect_anomaly(True) names the operation.",
    "unread": "To have the rank and the layer named, run the trial again with its seed and --steps {step}.",
    "weights": "Lower the learning rate, or in half precision raise the optimizer's eps.",
}
_SPREAD = "The reduction of the gradients then spread it to the other ranks."
_THEN = {
    "input": _SPREAD,
    "gradient": _SPREAD,
    "weights": "Its gradients were still finite.",
    "unread": "It may have come from any rank's gradients, which were not read in that step.",
    "skipped": "The gradient scaler skipped that step and all after it, so the weights are finite but are not trained.",
}
LOSS = "the loss"
_WHERE = {
    "input": "what was given to {}",
    "output": "the output of {}",
    "loss": "the loss, while every layer's output was finite",
    "input gradient": "the gradient that flows back from {}",
    "output gradient": "the gradient of the output of {}",
}


@dataclass(frozen=True)
class Layer:
    """The first value in a pass that was not finite."""

    what: Literal["input", "output", "loss", "input gradient", "output gradient"]
    name: str
    frames: tuple[Location, ...]  # the likeliest line first
    position: int  # in its pass
    is_coupled: bool  # the ranks exchange tensors inside a pass, so it may have come from a peer


class NonFinite(Event, tag="NonFinite", frozen=True):
    model: CallId
    step: int
    names: tuple[str, ...]
    site: int
    # The last two: the gradients were not read in this step; and a scaler skipped it, and every step after it.
    source: Literal["input", "gradient", "weights", "unread", "skipped"]
    applied: bool = True  # False when this rank's weights were not seen to take it in
    layer: Layer | None = None
    may_be_received: bool = False  # it was there when a pass began, on a rank that gets tensors from another stage


class NonFiniteNumbers(Fault):
    hears = (NonFinite,)

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._heard = [collections.deque[NonFinite](maxlen=MAX_KEPT) for _ in history.ranks]

    def hear(self, rank: int, event: NonFinite) -> None:
        heard = self._heard[rank]
        if len(heard) < MAX_KEPT or not heard[0].applied:
            heard.append(event)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history = self.history
        # Gradients that never reached the weights only matter if they are what the run stopped for.
        complained = any(record.failure and _ABOUT_NUMBERS.search(record.failure.message) for record in history.ranks)
        seen = [(rank, event) for rank, heard in enumerate(self._heard) for event in heard]
        if (step := min((event.step for _, event in seen if event.applied or complained), default=None)) is None:
            return []
        origins = _origins([(rank, event) for rank, event in seen if event.step == step])
        first = next(iter(origins.values()))
        stacks = [history.ranks[rank].at(event.site) for rank, event in origins.items()]
        what, then, fix = wording.listing(first.names), _THEN[first.source], _FIXES[first.source].format(step=step)
        if first.source in ("input", "gradient"):
            what = what if first.names == (LOSS,) else f"the gradient of {what}"
        elif first.source == "skipped":
            what = LOSS
        if layer := first.layer:
            if first.source != "skipped":
                then = f"It reached {what}. {then}" if first.names else "It then spread to the weights."
            what, stacks = _WHERE[layer.what].format(layer.name), [layer.frames, *stacks]
        elif first.source == "gradient" and step > 1:
            fix += f" To have the layer named, run the trial again with its seed and --steps {step}."
        return [
            Finding(
                "non-finite",
                "error",
                f"A NaN or an infinity arose on {name_ranks(origins)} in step {step}, in {what}"
                f"{',' * (',' in what and bool(layer))}{wording.at(stacks[0])}.{wording.quote(stacks[0])}\n{then}",
                fix,
                ranks=tuple(origins),
                locations=tuple(dict.fromkeys([*stacks[0][:5], *wording.locations(stacks)]))[:8],
            )
        ]


def _origins(seen: list[tuple[int, NonFinite]]) -> dict[int, NonFinite]:
    origins = {rank: event for rank, event in seen if event.source not in ("weights", "unread")} or dict(seen)
    origins = {rank: event for rank, event in origins.items() if not event.may_be_received} or origins
    coupled = {rank: event.layer.position for rank, event in origins.items() if event.layer and event.layer.is_coupled}
    return {rank: origins[rank] for rank, at in coupled.items() if at == min(coupled.values())} or origins
