"""`model-mismatch`: DDP pairs parameters and buffers by position, so every rank must list the same ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry, Replay, Role
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._diagnose.state.matching import Matching
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Event


@dataclass(frozen=True)
class Slot:
    """A parameter or buffer that DDP pairs with its peers' by position."""

    name: str
    tensor: str
    role: Literal["parameter", "frozen parameter", "buffer"]


class Wrapped(Event, tag="Wrapped", frozen=True):
    """Sent before DDP's constructor runs. `model` is its group's channel and its place among that group's models."""

    model: CallId
    slots: tuple[Slot, ...]
    site: int
    stateless: tuple[tuple[str, str], ...] = ()  # the names and settings of layers such as Dropout


class ModelMismatch(Fault):
    role = Role.CAUSE
    hears = (Wrapped,)
    replays = {"model-mismatch": Replay("DDP expects same model|appears not to match|EnforceNotMet")}

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._unsettled: dict[CallId, dict[int, Wrapped]] = {}  # a model that all ranks agree on is forgotten

    def hear(self, rank: int, event: Wrapped) -> None:
        by_rank = self._unsettled.setdefault(event.model, {})
        by_rank[rank] = event
        if len(by_rank) == len(event.model[0].members) and len({each.slots for each in by_rank.values()}) == 1:
            del self._unsettled[event.model]

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history = self.history
        for by_rank in self._unsettled.values():
            slots = {rank: event.slots for rank, event in by_rank.items()}
            if len(set(slots.values())) == 1:
                continue
            if inquiry.desync or history.failed_in_setup():
                inquiry.explained = frozenset(range(len(history.ranks)))
            odd = wording.odd_ranks(slots)
            stacks = [history.ranks[rank].at(by_rank[rank].site) for rank in odd]
            difference, rows, fix = _difference(slots)
            message = (
                f"The model that DDP wraps{wording.at(stacks[0])} differs on {name_ranks(odd)}: {difference}.\n"
                f"DDP pairs parameters and buffers by their position, not by their name.\n\n{wording.table(rows)}"
            )
            return [Finding("model-mismatch", "error", message, fix, (), tuple(odd), wording.locations(stacks))]
        return []


class LayerMismatch(Fault):
    """Layers with no parameters, of which DDP takes no notice."""

    hears = (Wrapped,)
    yields_to = (ModelMismatch,)

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._matching = Matching[Wrapped]()
        self._first: tuple[str, Mapping[int, Wrapped]] | None = None

    def hear(self, rank: int, event: Wrapped) -> None:
        by_rank = self._matching.add(event.model, None, rank, event)
        models = [dict(each.stateless) for each in by_rank.values()]
        unlike = (name for name, own in event.stateless if any(model.get(name, own) != own for model in models))
        if not self._first and (name := next(unlike, None)):
            self._first = name, by_rank

    def find(self, inquiry: Inquiry) -> list[Finding]:
        if not self._first:
            return []
        name, by_rank = self._first
        rows = {rank: (dict(event.stateless).get(name, "none"),) for rank, event in by_rank.items()}
        odd = wording.odd_ranks(rows)
        frames = self.history.ranks[odd[0]].at(by_rank[odd[0]].site)
        return [
            Finding(
                "model-mismatch",
                "warning",
                f"Layer {name} of the model that DDP wraps{wording.at(frames)} differs on {name_ranks(odd)}.\n"
                f"It has no weights, so DDP averages the gradients of different models.\n\n{wording.table(rows)}",
                "Choose the model's settings on one rank, and pass them on with dist.broadcast_object_list(). If each "
                "rank is meant to have its own, nothing is wrong.",
                ranks=tuple(odd),
                locations=wording.locations([frames]),
            )
        ]


def _difference(slots: Mapping[int, tuple[Slot, ...]]) -> tuple[str, dict[int, tuple[str, ...]], str]:
    """What differs, each rank's side of it, and the fix."""
    models = [{slot.name: slot for slot in model} for model in wording.sides(slots)]
    names = list(dict.fromkeys(name for model in models for name in model))
    if partial := [name for name in names if not all(name in model for model in models)]:
        return (
            f"not every rank has {wording.listing(partial)}",
            {rank: (f"has {_listed(own, partial, '{0.name}') or 'none of them'}",) for rank, own in slots.items()},
            "Build the same layers on every rank, outside any branch on the rank, before wrapping.",
        )
    if unlike := [name for name in names if len({model[name] for model in models}) > 1]:
        return (
            f"the shape, dtype or requires_grad of {wording.listing(unlike)}",
            {rank: (_listed(own, unlike, "{0.role} {0.name} {0.tensor}"),) for rank, own in slots.items()},
            "Work out sizes, such as a vocabulary or a number of classes, from the whole data set and not from a "
            "rank's shard, and freeze the same parameters on every rank.",
        )
    moved = [column[0] for column in zip(*models, strict=True) if len(set(column)) > 1]
    return (
        f"{wording.listing(moved)} are registered in a different order",
        {rank: (_listed(own, moved, "{0.name}"),) for rank, own in slots.items()},
        "Register them in one order on every rank. A set's order differs between processes: use sorted(names).",
    )


def _listed(slots: tuple[Slot, ...], names: list[str], form: str) -> str:
    wanted = set(names)
    return wording.listing([form.format(slot) for slot in slots if slot.name in wanted])
