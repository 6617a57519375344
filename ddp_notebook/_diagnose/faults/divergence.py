"""`replica-divergence`: weights that should be equal on every rank, and are not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry
from ddp_notebook._diagnose.faults.crossed import CrossedCollectives
from ddp_notebook._diagnose.faults.model_mismatch import ModelMismatch
from ddp_notebook._diagnose.faults.reduction import Reduction
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._diagnose.state.matching import Matching
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Event, Frequent

BROADCAST = "    for parameter in model.parameters():\n        dist.broadcast(parameter.data, src=0)"
MAY_MEET = "\nIf they are to meet later, as in local SGD or DiLoCo, run enough steps to see that."
# Why a backward pass left its gradients as they were. With "alone", the wrapper reduced them in a group of one.
Unreduced = Literal["", "no_sync", "bypassed", "alone"]
_AFTER_A_JOIN = (
    "This follows a Join, which ends by making the weights equal, but not the optimizer's state or its schedule. A "
    "rank that ran out of data early has missed some steps of those.",
    "Give every rank the same number of batches, as DistributedSampler does. Or, after each Join, load the optimizer's "
    "and the scheduler's state_dict() of the rank that trained longest on all the others.",
)
_Slot = tuple[CallId, str]  # what may be meant has one of its own, so that it hides no error


class Tracked(Event, tag="Tracked", frozen=True):
    """Names the parameters whose digests a stream of `Weights` will carry."""

    model: CallId
    stream: str
    names: tuple[str, ...]
    outside: tuple[str, ...] = ()  # those that DDP does not hold

    @property
    def doubt(self) -> str:
        """Why they may be meant to differ, if they may."""
        return kind if (kind := self.stream.partition(" ")[0]) in ("loose", "frozen") else ""


class Weights(Frequent, tag="Weights", frozen=True):
    """Digests of parameters that should be equal on every rank at the same `number` of a stream."""

    model: CallId
    stream: str
    number: int  # below 0 before a step, where that is reported too
    step: int
    moment: Literal["forward", "step", "end"]
    digests: tuple[int, ...]
    whole: bool  # False when large parameters were sampled
    site: int = 0
    settings: tuple[tuple[str, str], ...] = ()  # the optimizer's `lr` and the like
    unreduced: Unreduced = ""
    backward_site: int = 0
    bare_site: int = 0  # of the call that bypassed the wrapper


class JoinEnded(Event, tag="JoinEnded", frozen=True):
    """Every rank has been given the weights of the one that trained longest, and the model has a new key."""

    earlier: CallId
    model: CallId


@dataclass(frozen=True)
class Drift:
    tracked: Tracked
    weights: Mapping[int, Weights]  # by rank
    names: tuple[str, ...]
    is_old: bool = False  # an earlier cell was told of it

    @property
    def some(self) -> Weights:
        return next(iter(self.weights.values()))

    @property
    def has_different_settings(self) -> bool:
        return len({weights.settings for weights in self.weights.values()}) > 1


class ReplicaDivergence(Fault):
    """Compares the ranks' digests as they arrive, and keeps only where they first came apart."""

    yields_to = (ModelMismatch, Reduction)
    hears = (Tracked, Weights, JoinEnded)

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._drifts: dict[_Slot, Drift] = {}
        self._tracked: dict[tuple[CallId, str], Tracked] = {}
        self._pending = Matching[Weights]()
        self._resynced: set[_Slot] = set()
        self._told: set[_Slot] = set()  # and not seen to agree since
        self._joined: dict[CallId, bool] = {}  # models that a Join ends or begins, and whether one began them

    def go_on_from(self, earlier: "ReplicaDivergence", *, was_told: bool) -> None:
        self._tracked, self._pending, self._resynced = earlier._tracked, earlier._pending, earlier._resynced
        self._joined = earlier._joined
        self._told = earlier._told | set(earlier._drifts if was_told else ())

    def hear(self, rank: int, event: Tracked | Weights | JoinEnded) -> None:
        if isinstance(event, JoinEnded):
            self._joined = {event.earlier: False, **self._joined, event.model: True}
            return
        if isinstance(event, Tracked):
            self._tracked[event.model, event.stream] = event
            return
        if self.history.ranks[rank].has_reached_limit:
            return
        by_rank = self._pending.add(event.model, (event.stream, event.number), rank, event)
        if by_rank and (tracked := self._tracked.get((event.model, event.stream))):
            self._compare(tracked, by_rank)

    def was_apart_in(self, step: int) -> bool:
        """Whether the forward pass of this step ran on replicas that differed."""
        return any(drift.some.step + (drift.some.moment == "step") <= step for drift in self._drifts.values())

    def find(self, inquiry: Inquiry) -> list[Finding]:
        # That fault asks this one which came first, so it cannot be among `yields_to`.
        errors = {each.kind for found in inquiry.found.values() for each in found if each.severity == "error"}
        if "unreplicated-input" in errors or inquiry.state_of(CrossedCollectives).has_mixed_gradients:
            return []
        alike: dict[object, list[Drift]] = {}  # each shard of a parameter has replicas of its own
        for (model, sort), drift in self._drifts.items():
            key = (model[0] if model in self._joined else model), sort
            alike.setdefault(drift.tracked.stream if model[0].group == "mesh" else key, []).append(drift)
        is_cut_short = inquiry.is_cut_short(self.history)
        return [_finding(self.history, drifts, self._joined, is_cut_short) for drifts in alike.values()]

    def _compare(self, tracked: Tracked, by_rank: Mapping[int, Weights]) -> None:
        some, model = next(iter(by_rank.values())), (tracked.model, tracked.doubt)
        columns = zip(*{weights.digests for weights in by_rank.values()}, strict=False)
        names = tuple(name for name, column in zip(tracked.names, columns, strict=False) if len(set(column)) > 1)
        earlier = self._drifts.get(model)
        if earlier is None:
            drift = Drift(tracked, by_rank, names, model in self._told)
            if not names:
                self._told.discard(model)
            # After training, one rank may rightly load or convert its weights; so the end only clears.
            if names and some.moment != "end" and (model not in self._resynced or drift.has_different_settings):
                self._drifts[model] = drift
        elif self._has_healed(earlier, tracked, names, some):
            # The user brings the replicas together themselves, as local SGD does.
            del self._drifts[model]
            self._resynced.add(model)

    @staticmethod
    def _has_healed(drift: Drift, tracked: Tracked, differing: tuple[str, ...], now: Weights) -> bool:
        # A layer that was replaced after wrapping has the names of the one that DDP still holds.
        namesakes = set(drift.tracked.outside) - set(tracked.outside)
        equal = set(tracked.names) - set(differing) - namesakes
        sees_as_much = now.whole or not drift.some.whole
        return sees_as_much and equal.issuperset(drift.names) and not drift.has_different_settings


def _finding(history: History, drifts: list[Drift], joined: Mapping[CallId, bool], is_cut_short: bool) -> Finding:
    drift = min(drifts, key=lambda each: (each.some.step, min(each.weights)))
    odd = _odd_ranks(drift)
    culprit = next((rank for rank in odd if drift.weights[rank].unreduced), odd[0])
    record, weights = history.ranks[culprit], drift.weights[culprit]
    cause, fix = _cause(drift, wording.at(record.at(weights.backward_site)))
    if joined.get(drift.tracked.model) and not weights.unreduced and not drift.tracked.outside:
        cause, fix = _AFTER_A_JOIN
    if bare := record.at(weights.bare_site):
        cause += f"\nThe module inside it was called{wording.at(bare)}.{wording.quote(bare)}"
    when = f"after step {weights.step}" if weights.moment == "step" else f"at the start of step {weights.step}"
    who = "between the ranks" if len(odd) == len(drift.weights) else f"on {name_ranks(odd)}"
    verb = "differs" if len(drift.names) == 1 else "differ"
    # Replicas that part on purpose cannot be told from a fault before they meet again.
    is_local = all(each.unreduced == "no_sync" for each in drift.weights.values()) and not drift.has_different_settings
    if may_meet := is_cut_short and is_local:
        fix += MAY_MEET
    return Finding(
        "replica-divergence",
        "warning" if drift.tracked.doubt or may_meet or drift.tracked.model in joined else "error",
        f"The replicas drifted apart: {wording.listing(drift.names)} {verb} {who} {when}"
        f"{wording.at(record.at(weights.site))}.\n{cause}",
        fix,
        ranks=tuple(sorted({rank for each in drifts for rank in _odd_ranks(each)})),
        locations=wording.locations(map(record.at, (weights.site, weights.backward_site, weights.bare_site))),
    )


def _odd_ranks(drift: Drift) -> list[int]:
    return wording.odd_ranks({rank: weights.digests for rank, weights in drift.weights.items()})


def _cause(drift: Drift, backward: str) -> tuple[str, str]:
    every, is_on_a_mesh = drift.weights.values(), drift.tracked.model[0].group == "mesh"
    if drift.tracked.doubt == "frozen":
        return (
            "This module runs on the way to a replicated model's loss. It is not trained, so nothing makes it equal.",
            "Build it from one seed on every rank, load one checkpoint into it, or copy it only after the model was "
            "wrapped. If each rank is meant to have its own, nothing is wrong.",
        )
    if is_on_a_mesh and set(drift.names) <= set(drift.tracked.outside):
        return (
            "These parameters are trained beside the sharded model, and nothing averages their gradients.",
            "Make them a part of the module before fully_shard(module), or give their module a fully_shard of its "
            "own. If each rank is meant to have its own, nothing is wrong.",
        )
    if is_on_a_mesh and drift.some.number == -1:
        return (
            f"{wording.sentence(name_ranks(drift.weights))} should hold the same values, and began apart. "
            "Unlike DDP, FSDP broadcasts nothing by default, and tensor parallelism only what its plan names.",
            "Build the model from one seed on every rank, or load one checkpoint, and give each rank a seed of its own "
            "only after that.",
        )
    if set(drift.names) <= set(drift.tracked.outside):
        return (
            "DDP does not hold these parameters, so it neither broadcasts them nor averages their gradients. They "
            "were added, replaced or unfrozen after the model was wrapped, or live outside it.",
            "Make them trainable parts of the module before DistributedDataParallel(module), or wrap their module in "
            "a DDP of its own. If each rank is meant to have its own, nothing is wrong.",
        )
    if cause := different_settings({rank: weights.settings for rank, weights in drift.weights.items()}):
        return cause
    unreduced = {weights.unreduced for weights in every}
    if "no_sync" in unreduced:
        return (
            f"The gradients were not reduced: the last backward pass before the step{backward} ran under no_sync().",
            "Run the forward and backward passes of the last micro-batch before each step outside no_sync().",
        )
    if "alone" in unreduced:
        return (
            "The gradients were not reduced. FSDP was given one rank to shard over, so it switched to NO_SHARD, and "
            "no longer averages between the replicas of hybrid sharding.",
            "Give it a mesh of one dimension that holds all these ranks, with ShardingStrategy.NO_SHARD, or shard over "
            "two ranks or more.",
        )
    if "bypassed" in unreduced:
        return (
            f"The gradients were not reduced: the backward pass{backward} followed no forward pass of the DDP wrapper.",
            "Train through the wrapper: call model(batch), not model.module(batch) or the module's other methods.",
        )
    if drift.is_old:
        return (
            "They came apart in an earlier cell, and nothing has brought them together since.",
            f"Give every rank the same weights, and a new optimizer if it has state:\n{BROADCAST}",
        )
    if drift.some.moment == "forward":
        return (
            "The weights were changed outside the optimizer, or a step was taken on some ranks only.",
            f"Load, clamp, reset and step on every rank alike. After a change on one rank, pass it on:\n{BROADCAST}",
        )
    if is_on_a_mesh:
        return (
            f"{wording.sentence(name_ranks(drift.weights))} should hold the same values, but got different gradients, "
            "or changed them differently before the step.",
            "Give the ranks of a tensor-parallel group the same batch and the same dropout masks, and put a layer that "
            "sees only a part of the sequence in the plan, under SequenceParallel. Leave no trained parameter out of "
            "fully_shard, and turn gradient sync on for the last micro-batch.",
        )
    if all(weights.site and not weights.backward_site for weights in every):
        return (
            "The gradients were not reduced: no backward pass reached DDP's hooks. Parameters lose them when they are "
            "moved or cast after the model was wrapped, and torch.autograd.grad goes past them.",
            "Call to(), cpu(), half() and the like before DistributedDataParallel(module), or wrap the module again "
            "after them. Get the gradients from backward().",
        )
    return (
        "The gradients were averaged and the settings agree, so the gradients, the weights or the optimizer's state "
        "were changed outside the optimizer, differently on each rank.",
        "Between backward and step, do the same on every rank: clipping, scaling and noise included. Load an "
        "optimizer's checkpoint on every rank.",
    )


def different_settings(by_rank: Mapping[int, tuple[tuple[str, str], ...]]) -> tuple[str, str] | None:
    """The cause and its fix, if the ranks' optimizers differ."""
    if len(set(by_rank.values())) == 1:
        return None
    settings = {rank: dict(own) for rank, own in by_rank.items()}
    names = [name for name in settings[min(settings)] if len({own.get(name) for own in settings.values()}) > 1]
    rows = {rank: tuple(f"{name} = {own.get(name)}" for name in names) for rank, own in settings.items()}
    return (
        f"The optimizer's {' and '.join(names) or 'kind'} is not the same on every rank:\n\n{wording.table(rows)}",
        "Give the optimizer and its scheduler the same numbers on every rank. Reduce a metric before a "
        "scheduler sees it:\n    dist.all_reduce(loss)\n    scheduler.step(loss / world_size)",
    )
