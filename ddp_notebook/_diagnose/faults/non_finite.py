"""`non-finite`: the rank on which a NaN or an infinity arose, before the all-reduce gave it to every rank."""

import re
from dataclasses import dataclass
from typing import Literal

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Inquiry, Replay
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.channels import Meeting
from ddp_notebook._protocol.events import Event

_ABOUT_NUMBERS = re.compile(r"\bnan\b|\binf\b|finite", re.IGNORECASE)
_FIXES = {
    "input": "The batch itself holds NaN. Clean or skip such samples in the data set.",
    "gradient": "Look in that rank's loss for a division by zero, as by a count of valid labels, or the log or root "
    "of a value that is not positive. torch.autograd.set_detect_anomaly(True) names the operation.",
    "weights": "Lower the learning rate, or in half precision raise the optimizer's eps.",
}


_BEFORE = """\

# Plain torch says nothing about this fault, so look at the weights after each step.
from torch.optim.optimizer import register_optimizer_step_post_hook

finite = []
register_optimizer_step_post_hook(
    lambda optimizer, *_: finite.extend(p.isfinite().all() for group in optimizer.param_groups for p in group["params"])
)
"""
_AFTER = 'assert all(finite), "non-finite: a weight is NaN or infinite"\n'


@dataclass(frozen=True)
class NonFinite(Event, tag="NonFinite"):
    model: Meeting
    step: int
    names: tuple[str, ...]
    site: int
    source: Literal["input", "gradient", "weights"]
    applied: bool = True  # False when the run raised before the optimizer stepped


class NonFiniteNumbers(Collecting[NonFinite]):
    hears = (NonFinite,)
    replays = {"non-finite": Replay(before=_BEFORE, after=_AFTER)}

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history = self.history
        # Gradients that never reached the weights only matter if they are what the run stopped for.
        complained = any(record.failure and _ABOUT_NUMBERS.search(record.failure.message) for record in history.ranks)
        seen = [(r, e) for r, heard in enumerate(self.heard) for e in heard if e.applied or complained]
        if not seen:
            return []
        _, first = min(seen, key=lambda pair: (pair[1].step, pair[1].source == "weights"))
        is_gradient = first.source != "weights"
        origins = {r: e for r, e in seen if e.step == first.step and (e.source != "weights") == is_gradient}
        stacks = [history.ranks[rank].at(event.site) for rank, event in origins.items()]
        what = f"the gradient of {wording.listing(first.names)}" if is_gradient else wording.listing(first.names)
        spread = "The all-reduce then spread it to every rank." if is_gradient else "Its gradients were still finite."
        return [
            Finding(
                "non-finite",
                "error",
                f"A NaN or an infinity arose on {name_ranks(origins)} in step {first.step}, in {what}"
                f"{wording.at(stacks[0])}.{wording.quote(stacks[0])}\n{spread}",
                _FIXES[first.source],
                ranks=tuple(origins),
                locations=wording.locations(stacks),
            )
        ]
