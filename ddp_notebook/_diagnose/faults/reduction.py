"""`unused-parameter` and `marked-ready-twice`: DDP waits for exactly one gradient for each parameter."""

import re

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry, Replay, Role
from ddp_notebook._diagnose.faults.model_mismatch import ModelMismatch
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding, Location, name_ranks
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Event, Failure

TWICE = re.compile(r"mark a variable ready only once|marked as ready twice")
UNFINISHED = re.compile(r"Expected to have finished reduction|has parameters that were not used in producing")
_TWO_GRADIENTS = (
    "got two gradients for one forward pass",
    "DDP reduces each parameter once. A second gradient comes from a layer that runs under several reentrant "
    "checkpoints, from a second backward call, or from using the parameter outside forward.",
    "Use checkpoint(..., use_reentrant=False), and add the losses up for a single backward call. If the graph is the "
    "same in every step, DistributedDataParallel(model, static_graph=True) also works.",
)
_TAKEN_FOR_UNUSED = (
    "was marked ready as unused, and then got a gradient",
    "With find_unused_parameters=True, DDP counts only what leads to forward's outputs. It misses a parameter that "
    "the loss uses outside forward, or that sits in a reentrant checkpoint.",
    "Use the parameter inside forward and return the result, use checkpoint(..., use_reentrant=False), or turn "
    "find_unused_parameters off.",
)


class Unused(Event, tag="Unused", frozen=True):
    """Parameters that DDP still waits for after backward. With no names, it withdraws the last one."""

    model: CallId
    step: int
    names: tuple[str, ...]
    site: int
    definitions: tuple[Location, ...] = ()
    frozen: bool = False  # they stopped requiring gradients after DDP took them


class ReadyTwice(Event, tag="ReadyTwice", frozen=True):
    names: tuple[str, ...]
    site: int
    taken_for_unused: bool = False


class Reduction(Fault):
    role = Role.CAUSE
    yields_to = (ModelMismatch,)
    hears = (Unused, ReadyTwice)
    replays = {"unused-parameter": Replay(UNFINISHED.pattern), "marked-ready-twice": Replay(TWICE.pattern)}

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._unused: list[dict[CallId, Unused]] = [{} for _ in history.ranks]
        self._twice: dict[int, ReadyTwice] = {}

    def hear(self, rank: int, event: Unused | ReadyTwice) -> None:
        if isinstance(event, ReadyTwice):
            self._twice[rank] = event
        elif not (self.history.is_frozen or self.history.ranks[rank].has_reached_limit):
            self._unused[rank][event.model] = event

    def find(self, inquiry: Inquiry) -> list[Finding]:
        return _ready_twice(self.history, self._twice) or _unused(self.history, self._unused)


def is_reducers_error(failure: Failure) -> bool:
    return bool(TWICE.search(failure.message) or UNFINISHED.search(failure.message))


def _ready_twice(history: History, heard: dict[int, ReadyTwice]) -> list[Finding]:
    """A second gradient is only a fault where DDP objects: with static_graph it does not."""
    twice = {
        rank: heard[rank]
        for rank, record in enumerate(history.ranks)
        if rank in heard and record.failure and TWICE.search(record.failure.message)
    }
    if not twice:
        return []
    stacks = [history.ranks[rank].at(event.site) for rank, event in twice.items()]
    names = list(dict.fromkeys(name for event in twice.values() for name in event.names))
    what, why, fix = _TAKEN_FOR_UNUSED if all(event.taken_for_unused for event in twice.values()) else _TWO_GRADIENTS
    where = f"on {name_ranks(twice)}{wording.at(stacks[0])}.{wording.quote(stacks[0])}"
    message = f"{wording.listing(names)} {what} {where}\n{why}"
    return [Finding("marked-ready-twice", "error", message, fix, (), tuple(twice), wording.locations(stacks))]


def _unused(history: History, heard: list[dict[CallId, Unused]]) -> list[Finding]:
    events = [(rank, e) for rank, by_model in enumerate(heard) for e in by_model.values() if e.names]
    if not events:
        return []
    first = min((event for _, event in events), key=lambda event: event.step)
    by_rank = {rank: event for rank, event in events if (event.model, event.step) == (first.model, first.step)}
    stacks = [history.ranks[rank].at(event.site) for rank, event in by_rank.items()]
    names = list(dict.fromkeys(name for event in by_rank.values() for name in event.names))
    rows = {r: (wording.listing(by_rank[r].names) if r in by_rank else "none seen",) for r in first.model[0].members}
    differs = len(set(rows.values())) > 1
    made = f"\nThe layer is made{wording.at(first.definitions)}.{wording.quote(first.definitions)}"
    made = made if first.definitions else ""
    when = f" in step {first.step}" if first.step else ""  # a log does not say
    return [
        Finding(
            "unused-parameter",
            "error",
            f"{wording.listing(names)} got no gradient{when} on {name_ranks(by_rank)}"
            f"{wording.at(stacks[0])}.{made}\n"
            "DDP waits for every parameter, so this step's gradients are not averaged, and the next forward pass "
            "fails or hangs." + (f" Unused parameters by rank:\n\n{wording.table(rows)}" if differs else ""),
            _fix(first, differs),
            ranks=tuple(by_rank),
            locations=wording.locations([*stacks[:4], *([place] for place in first.definitions)]),
        )
    ]


def _fix(event: Unused, differs: bool) -> str:
    search = (
        "let DDP look for them in every step:\n    DistributedDataParallel(model, find_unused_parameters=True)\n"
        'In Lightning that is strategy="ddp_notebook_find_unused_parameters_true" in a notebook, and '
        '"ddp_find_unused_parameters_true" in a script; in Hugging Face, ddp_find_unused_parameters=True.'
    )
    if event.frozen:
        return (
            f"They were frozen after DDP took them. If they take turns, as a GAN's two halves do, {search}\n"
            "If they are never trained, freeze them before the model is wrapped."
        )
    if differs or event.step > 1:
        return f"Use them in every step's loss, or {search}"
    return (
        f"Remove the layer, or freeze it with requires_grad_(False) before wrapping. If it is used at times, {search}"
    )
