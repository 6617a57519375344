"""`replica-divergence` where no wrapper says which parameters are replicas, so that evidence must.

An equal start is none: two stages of a pipeline that are built from one seed start alike.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry
from ddp_notebook._diagnose.faults.divergence import BROADCAST, MAY_MEET, ReplicaDivergence, different_settings
from ddp_notebook._diagnose.faults.non_finite import NonFiniteNumbers
from ddp_notebook._diagnose.faults.separate_copies import SeparateCopies
from ddp_notebook._diagnose.state.history import MAX_KEPT, History
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.channels import Runs, ranks_in
from ddp_notebook._protocol.events import Event, Frequent

UNKNOWN = (
    "No wrapper holds the trained parameters, and their gradients were not seen to be averaged, so it is not known "
    "which ranks should agree on them."
)
Ranks = frozenset[int]
# From the strongest: what shows that ranks hold replicas of a parameter.
Evidence = Literal["gradient", "tie", "rows", "layer", "mesh", "broadcast", "equal gradient", "module"]


class OwnParameter(msgspec.Struct, frozen=True, array_like=True):
    name: str
    shape: tuple[int, ...]
    root: int  # the same for the parameters of one model; 0 if it is in none
    shared: int  # equal on the ranks on which a collective made it equal; otherwise 0
    tie: int  # the number of a tie of which this rank uses only some ends; otherwise 0
    ends: tuple[int, ...]
    rows: int = 0  # equal on the ranks that each run its layer on their own rows of one input; otherwise 0


class OwnParameters(Event, tag="OwnParameters", frozen=True):
    """Names what a stream of `OwnStep` will carry."""

    stream: int
    parameters: tuple[OwnParameter, ...]
    is_small: bool  # which decides how digests are made
    groups: tuple[Runs, ...]  # the rank's process groups


class OwnStep(Frequent, tag="OwnStep", frozen=True):
    """Digests, one for each parameter. Those of gradients are 0 where they would prove nothing."""

    stream: int
    number: int  # 0 for the weights as training left them
    step: int
    site: int = 0
    after: tuple[int, ...] = ()
    before: tuple[int, ...] = ()
    gradients: tuple[int, ...] = ()  # that the step used
    own: tuple[int, ...] = ()  # that the backward pass left
    settings: tuple[tuple[str, str], ...] = ()
    reduced: tuple[int, ...] = ()  # like `OwnParameter.shared`, for the gradients
    has_exchanged: bool = False  # more than a number, since the backward pass began
    is_averaged: bool = False  # about as much as the gradients
    is_mixed: bool = False  # the weights changed between steps, after an exchange
    linked: Runs = ()  # the ranks that run other parts of this one's passes


@dataclass
class _Reports:
    """Of one stream of one rank: the first steps, the powers of two, and the last steps."""

    held: OwnParameters
    steps: dict[int, OwnStep] = field(default_factory=dict)
    is_mixed: bool = False

    def add(self, event: OwnStep) -> None:
        self.is_mixed |= event.is_mixed
        if event.after:
            self.steps[event.number] = event
        if len(self.steps) > 3 * MAX_KEPT:
            del self.steps[next(number for number in self.steps if number > MAX_KEPT and number.bit_count() > 1)]


class _RankEvidence(NamedTuple):
    """One rank's parameter."""

    reports: _Reports
    at: int

    @property
    def parameter(self) -> OwnParameter:
        return self.reports.held.parameters[self.at]

    def read(self, number: int, column: str) -> int | None:
        values = getattr(self.reports.steps.get(number), column, ())
        return values[self.at] if self.at < len(values) else None

    def is_linked_to(self, ranks: Ranks) -> bool:
        linked = next((step.linked for step in self.reports.steps.values() if step.linked), ())
        return bool(linked) and not ranks.isdisjoint(ranks_in(linked))


Copies = Mapping[int, _RankEvidence]  # by rank


class _UnwrappedDrift(NamedTuple):
    number: int
    column: str  # "before" or "after"
    evidence: Evidence
    copies: Copies


class UnwrappedDivergence(Fault):
    yields_to = (NonFiniteNumbers, SeparateCopies, ReplicaDivergence)
    hears = (OwnParameters, OwnStep)

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._reports: dict[tuple[int, int], _Reports] = {}
        self._has_news = False

    def go_on_from(self, earlier: "UnwrappedDivergence", *, was_told: bool) -> None:
        self._reports = earlier._reports

    def hear(self, rank: int, event: OwnParameters | OwnStep) -> None:
        if isinstance(event, OwnParameters):
            self._reports.pop((rank, event.stream - MAX_KEPT), None)
            self._reports[rank, event.stream] = _Reports(event)
        elif reports := self._reports.get((rank, event.stream)):
            self._has_news |= bool(event.number)
            reports.add(event)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        table = self._table() if self._has_news else []
        drifts, has_steady, judged = [], False, set()
        for copies, evidence in _replicas(table):
            judged |= {copy.parameter.name for copy in copies.values()}
            if moment := _first_difference(copies):
                drifts.append(_UnwrappedDrift(*moment, evidence, copies))
            else:
                has_steady = True
        if not drifts:
            if not has_steady and inquiry.outcome != "running" and any(map(_may_be_replicas, table)):
                self.history.notes[UNKNOWN] = self.history.unwatched[UNKNOWN] = None
            elif inquiry.outcome != "running" and (names := [n for n in _alike_among_slices(table) if n not in judged]):
                note = (
                    f"{wording.listing(names)} began equal and came apart, on ranks that run parts of each other's "
                    "passes. That is right for slices of a layer. A replica, such as a norm under sequence "
                    "parallelism, needs its gradient summed, and it is not known which these are."
                )
                self.history.notes[note] = self.history.unwatched[note] = None
            return []
        is_cut_short = inquiry.is_cut_short(self.history)
        errors = [drift for drift in drifts if _is_an_error(drift, is_cut_short, has_steady)]
        return [_finding(self.history, errors or drifts, is_error=bool(errors), is_cut_short=is_cut_short)]

    def _table(self) -> list[Copies]:
        """What several ranks hold under one name, or as ends of one tie. A name that comes again is another model's."""
        table: dict[Hashable, dict[int, _RankEvidence]] = {}
        for (rank, _), reports in sorted(self._reports.items(), key=lambda pair: pair[0]):
            for at, each in enumerate(reports.held.parameters):
                keys = ((each.tie or each.name, each.shape, reports.held.is_small, turn) for turn in itertools.count())
                table.setdefault(next(key for key in keys if rank not in table.get(key, ())), {})[rank] = _RankEvidence(
                    reports, at
                )
        return [copies for copies in table.values() if len(copies) > 1]


def _may_be_replicas(copies: Copies) -> bool:
    return not any(copy.is_linked_to(frozenset(copies)) for copy in copies.values()) and bool(_first_difference(copies))


def _alike_among_slices(table: list[Copies]) -> list[str]:
    """Whole layers that began equal and drifted, in a model whose other layers began apart."""
    linked = [copies for copies in table if all(copy.is_linked_to(frozenset(copies)) for copy in copies.values())]
    apart = {_layer(copies[min(copies)]) for copies in linked if not _agree(copies, 1, "before")}
    drifted = (copies[min(copies)] for copies in linked if apart and _first_difference(copies))
    return [copy.parameter.name for copy in drifted if _layer(copy) not in apart]


def _replicas(table: list[Copies]) -> Iterator[tuple[Copies, Evidence]]:
    proven: list[dict[Ranks, Evidence]] = [{} for _ in table]
    for copies, known in zip(table, proven, strict=True):
        for ranks, evidence in _direct_evidence(copies):
            if not any(ranks <= other for other in known):
                known[ranks] = evidence
    layers = {
        (_layer(copies[min(ranks)]), ranks) for copies, known in zip(table, proven, strict=True) for ranks in known
    }
    models = {
        (_model(copies[min(ranks)]), ranks) for copies, known in zip(table, proven, strict=True) for ranks in known
    }
    groups = {ranks for known in proven for ranks, evidence in known.items() if evidence == "gradient"}
    for copies, known in zip(table, proven, strict=True):
        for ranks, evidence in _indirect_evidence(copies, layers, models, groups):
            if all(ranks.isdisjoint(other) for other in known):
                known[ranks] = evidence
        yield from (({rank: copies[rank] for rank in sorted(ranks)}, evidence) for ranks, evidence in known.items())


def _direct_evidence(copies: Copies) -> Iterator[tuple[Ranks, Evidence]]:
    for number in (1, 2, 3):
        yield from ((ranks, "gradient") for ranks in _sides(copies, _reader(number, "reduced")))
    for column in ("gradients", "own"):
        telling = [number for number in (1, 2, 3) if any(copy.read(number, column) for copy in copies.values())]
        for ranks in _sides(copies, _reader(telling[0], column)) if telling else ():
            some, these = copies[min(ranks)], {rank: copies[rank] for rank in ranks}
            if not some.is_linked_to(ranks) and not some.reports.steps[telling[0]].has_exchanged:
                continue  # they merely compute the same
            if _agree(these, 1, "before"):
                yield ranks, "gradient"
            elif all(_agree(these, number, column) for number in telling):
                # Under tensor parallelism, a bias that each rank adds to a sum has equal gradients too.
                yield ranks, "equal gradient" if some.is_linked_to(ranks) else "gradient"
    for ranks in _sides(copies, lambda copy: copy.parameter.tie and copy.read(1, "before")):
        if len({copies[rank].parameter.ends for rank in ranks}) > 1:
            yield ranks, "tie"
    for ranks in _sides(copies, lambda copy: copy.parameter.rows and (copy.parameter.rows, copy.read(1, "before"))):
        yield ranks, "rows"
    for ranks in _sides(copies, lambda copy: copy.parameter.shared and (copy.parameter.shared, copy.read(1, "before"))):
        if not copies[min(ranks)].is_linked_to(ranks):
            yield ranks, "broadcast"


def _indirect_evidence(
    copies: Copies, layers: set[tuple[Hashable, Ranks]], models: set[tuple[Hashable, Ranks]], groups: set[Ranks]
) -> Iterator[tuple[Ranks, Evidence]]:
    """Only among ranks that do not run parts of each other's passes."""
    own_groups = {frozenset(ranks_in(runs)) for copy in copies.values() for runs in copy.reports.held.groups}
    for ranks in sorted(own_groups | {ranks for _, ranks in models}, key=sorted):
        if len(ranks) < 2 or not ranks <= copies.keys() or any(copies[rank].is_linked_to(ranks) for rank in ranks):
            continue
        some, began_alike = copies[min(ranks)], _agree({rank: copies[rank] for rank in ranks}, 1, "before")
        if some.parameter.root and (_layer(some), ranks) in layers:
            yield ranks, "layer"
        elif began_alike and some.parameter.root and (_model(some), ranks) in models:
            yield ranks, "module"
        elif began_alike and ranks not in groups and any(len(g) == len(ranks) and ranks.isdisjoint(g) for g in groups):
            yield ranks, "mesh"


def _layer(copy: _RankEvidence) -> Hashable:
    return _model(copy), copy.parameter.name.rpartition(".")[0]


def _model(copy: _RankEvidence) -> Hashable:
    return id(copy.reports), copy.parameter.root


def _reader(number: int, column: str) -> Callable[[_RankEvidence], Hashable]:
    return lambda copy: copy.read(number, column)


def _sides(copies: Copies, value_of: Callable[[_RankEvidence], Hashable]) -> list[Ranks]:
    """The sets of several ranks that share a value other than 0."""
    sides = wording.sides({rank: value_of(copy) for rank, copy in copies.items()})
    return [frozenset(ranks) for value, ranks in sides.items() if value and len(ranks) > 1]


def _agree(copies: Copies, number: int, column: str) -> bool:
    return len({copy.read(number, column) for copy in copies.values()}) == 1


def _first_difference(copies: Copies) -> tuple[int, str] | None:
    """When they first differed, unless they were equal again later, which shows that it is meant."""
    if any(copy.reports.is_mixed for copy in copies.values()):
        return None
    first = None
    numbers = set.intersection(*(set(copy.reports.steps) for copy in copies.values()))
    for number in sorted(numbers, key=lambda each: each or float("inf")):
        for column in ("before", "after"):
            if None in (values := {copy.read(number, column) for copy in copies.values()}):
                continue
            if len(values) > 1 and number:  # after training, one rank may rightly load other weights
                first = first or (number, column)
            elif len(values) == 1 and first and _sees_as_much(copies, first, (number, column)):
                return None
    return first


def _sees_as_much(copies: Copies, first: tuple[int, str], now: tuple[int, str]) -> bool:
    """A sample of a large parameter may miss the rows in which the whole was seen to differ."""

    def is_whole(number: int, column: str) -> bool:
        return number == 1 or (column == "after" and number.bit_count() <= 1)

    return next(iter(copies.values())).reports.held.is_small or is_whole(*now) or not is_whole(*first)


def _is_unreduced(drift: _UnwrappedDrift) -> bool:
    steps = [copy.reports.steps[drift.number] for copy in drift.copies.values()]
    is_local = drift.evidence in ("mesh", "broadcast", "module", "layer", "tie", "rows") or not any(
        s.is_averaged for s in steps
    )
    return drift.column == "after" and is_local and not _had_equal_gradients(drift) and not _was_reduced(drift)


def _had_equal_gradients(drift: _UnwrappedDrift) -> bool:
    size = len(drift.copies)
    sides = (_sides(drift.copies, _reader(drift.number, column)) for column in ("gradients", "own"))
    return any(len(ranks) == size for each in sides for ranks in each)


def _was_reduced(drift: _UnwrappedDrift) -> bool:
    return all(copy.read(drift.number, "reduced") for copy in drift.copies.values())


def _is_an_error(drift: _UnwrappedDrift, is_cut_short: bool, has_steady: bool) -> bool:
    """Replicas that part on purpose cannot be told from a fault before they meet again."""
    if drift.evidence in ("module", "equal gradient") or (drift.evidence == "broadcast" and has_steady):
        return False
    is_first_step = drift.column == "after" and all(len(copy.reports.steps) <= 2 for copy in drift.copies.values())
    return not (is_cut_short and drift.evidence not in ("layer", "tie") and (_is_unreduced(drift) or is_first_step))


_WHY: dict[Evidence, str] = {
    "gradient": "they have shared its gradient",
    "equal gradient": "they get the same gradient for it",
    "tie": "it was one tied tensor before the model was split",
    "rows": "it began equal, and each runs its layer on some rows of one input, as in sequence parallelism",
    "layer": "the rest of its layer is replicated",
    "module": "it began equal, and the rest of its model is replicated",
    "mesh": "it began equal, and the other groups of this size average their gradients",
    "broadcast": "a collective made it equal",
}


def _finding(history: History, drifts: list[_UnwrappedDrift], *, is_error: bool, is_cut_short: bool) -> Finding:
    drift = min(drifts, key=lambda each: (each.number, each.column == "after"))
    alike = [each for each in drifts if each[:2] == drift[:2]]
    names = list(dict.fromkeys(copy.parameter.name for each in alike for copy in each.copies.values()))
    odd = [wording.odd_ranks({rank: copy.read(*each[:2]) for rank, copy in each.copies.items()}) for each in alike]
    ranks = tuple(sorted(set().union(*odd)))
    steps = {rank: copy.reports.steps[drift.number] for rank, copy in drift.copies.items()}
    step = steps[min(steps)]
    frames = history.ranks[min(steps)].at(step.site)
    is_exact = drift.number == 1 or drift.number - 1 in drift.copies[min(steps)].reports.steps
    when = "at the start of" if drift.column == "before" else "after" if is_exact else "by"
    cause, fix = _cause(drift, steps)
    if not is_error:
        fix += "\nIf each rank is meant to have its own, nothing is wrong."
        fix += MAY_MEET * is_cut_short
    return Finding(
        "replica-divergence",
        "error" if is_error else "warning",
        f"The replicas drifted apart: {wording.listing(names)} {'differs' if len(names) == 1 else 'differ'} on "
        f"{name_ranks(ranks)} {when} step {step.step}{wording.at(frames)}.\n{wording.sentence(name_ranks(steps))} "
        f"should agree on {drift.copies[min(steps)].parameter.name}, since {_WHY[drift.evidence]}. {cause}",
        fix,
        ranks=ranks,
        locations=wording.locations([frames]),
    )


def _cause(drift: _UnwrappedDrift, steps: Mapping[int, OwnStep]) -> tuple[str, str]:
    if drift[:2] == (1, "before"):
        return "It began apart, and with no wrapper nothing makes it equal.", f"Before the first step:\n{BROADCAST}"
    if drift.column == "before":
        return "It was changed outside the optimizer.", f"Change it on every rank alike, or pass it on:\n{BROADCAST}"
    if _is_unreduced(drift) and drift.evidence == "rows":
        return (
            "Each rank has the gradient of its own rows, and nothing added those up before that step.",
            "On every rank that holds it, between backward and step:\n    dist.all_reduce(parameter.grad, group=group)",
        )
    if _is_unreduced(drift):
        return (
            "Nothing averaged its gradient before that step.",
            "On every rank that holds it, between backward and step:\n"
            "    dist.all_reduce(parameter.grad, group=group)\n    parameter.grad /= dist.get_world_size(group)",
        )
    return different_settings({rank: step.settings for rank, step in steps.items()}) or (
        "Its gradient or the optimizer's state was not the same on every rank, or it was changed between steps.",
        "Reduce every gradient, wait for the reductions that are asynchronous, and from there to the step do the same "
        "on every rank: clipping, scaling and noise included.",
    )
