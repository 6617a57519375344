"""Moves each fault up to the object that a user would drop or replace."""

import collections
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ddp_notebook._check import anatomy, causes, definitions
from ddp_notebook._check.anatomy import Step
from ddp_notebook._check.graph import Graph, Place
from ddp_notebook._check.survey import Fault
from ddp_notebook._internals import lightning_state, torch_pickling

_PASSAGES = (tuple, list, dict, set, frozenset, collections.deque, types.MethodType, types.BuiltinMethodType)
_WORK = (("torch.nn", "Module"), ("torch.optim", "Optimizer"), ("torch.utils.data", "Dataset"))
_INNER_WORKINGS = frozenset({"unpicklable", "held-lock", "started-threads", "shared-handle", "bad-descriptor"})


@dataclass
class Culprit:
    """`target` is what to change. `source` is what failed: the target, its class, or something inside it."""

    target: Place
    source: Place
    fault: Fault
    kind: str
    inside: list["Culprit"] = field(default_factory=list)  # other faults that the same change mends

    @property
    def is_handle(self) -> bool:
        """Whether it is a library's object whose inner workings are what failed."""
        return self.target is not self.source.anchor and self.source.anchor is self.source


def culprits(graph: Graph) -> list[Culprit]:
    sites = [site for place in graph.order for site in _sites(place)]
    if not sites:
        return []
    holders = _holders_of_work(graph)
    owners = [list(_library_owners(site, edge, holders)) for site, edge in sites]
    leaves: dict[Place, set[Place]] = collections.defaultdict(set)
    for (site, _), chain in zip(sites, owners, strict=True):
        for owner, _ in chain:
            leaves[owner].add(site.source)
    by_target: dict[tuple[Place, str], Culprit] = {}
    lifted = {site.source for (site, _), chain in zip(sites, owners, strict=True) if chain}
    for (site, _), chain in zip(sites, owners, strict=True):
        for owner, step in chain:
            if _is_sealed(owner, step, site, len(leaves[owner])):
                site.target = owner
                site.kind = "unpicklable" if site.kind in causes.BY_NAME else site.kind
            elif owner.visit.fault:
                site.target = owner
                break
        key = site.target, site.kind if site.target is site.source.anchor or site.source not in lifted else ""
        first = by_target.setdefault(key, site)
        if first is not site and first.source is not site.source:
            first.inside.append(site)
    return _absorb(list(by_target.values()))


def _sites(place: Place) -> Iterator[tuple[Culprit, tuple[Place, Step] | None]]:
    """One for each reference to a faulty object, since each holder may be a different thing to change."""
    visit = place.visit
    if visit.changed:
        yield Culprit(place.anchor, place, Fault("changes-itself", ""), "changes-itself"), None
    if visit.fault is None:
        return
    kind = causes.kind_of(place.obj, visit.fault)
    if place.parent is None:
        yield Culprit(place, place, visit.fault, kind), None
        return
    for parent, step in place.inbound or [(place.parent, place.step)]:
        target = parent.anchor if step.hidden or parent.anchor is not parent else place
        edge = (parent, step) if target is place else target.parent and (target.parent, target.step)
        yield Culprit(target, place, visit.fault, kind), edge or None


def _library_owners(
    site: Culprit, edge: tuple[Place, Step] | None, holders: set[Place]
) -> Iterator[tuple[Place, Step]]:
    """The objects above a fault whose library put it there, from the nearest up."""
    if site.kind not in _INNER_WORKINGS and site.kind not in causes.BY_NAME:
        return
    if torch_pickling.is_tensor(site.target.obj) or _is_users_code(site):
        return
    while edge:
        owner, step = edge
        if owner.anchor is not owner:
            return
        if not _is_passage(owner.obj):
            if not _made_by_library(owner, step, holders):
                return
            yield owner, step
        edge = (owner.parent and (owner.parent, owner.step)) or None


def _is_passage(obj: object) -> bool:
    return anatomy.is_a(obj, _PASSAGES) and definitions.is_standard(type(obj))


def _is_users_code(site: Culprit) -> bool:
    source = site.source.obj
    return definitions.is_definition(source) and definitions.is_users(source)


def _made_by_library(owner: Place, step: Step, holders: set[Place]) -> bool:
    kind, name = type(owner.obj), step.attribute
    if definitions.is_definition(owner.obj):
        return not definitions.is_users(owner.obj) and "__wrapped__" not in anatomy.namespace(owner.obj)
    maker = definitions.assigner(kind, name) or (kind if name.startswith("_") else None)
    if (
        maker is None
        or definitions.is_users(maker)
        or definitions.package_of(maker) in ("collections", "types", "argparse")
    ):
        return False
    if definitions.is_standard(maker):
        return True
    return bool(owner.visit.fault) or not (owner in holders or definitions.takes_argument(kind, name))


def _is_sealed(owner: Place, step: Step, site: Culprit, leaves: int) -> bool:
    """Whether a user would replace the owner as a whole, and not reach into it."""
    if owner.visit.fault or definitions.is_definition(owner.obj):
        return False
    maker = definitions.assigner(type(owner.obj), step.attribute) or type(owner.obj)
    if definitions.is_standard(maker) or leaves > 1:
        return True
    source = site.source.obj
    detachable = definitions.is_definition(source) or definitions.package_of(type(source)) == "weakref"
    return step.attribute.startswith("_") and not detachable


def _holders_of_work(graph: Graph) -> set[Place]:
    """The places that are, or contain, the user's training: nobody would drop those."""
    holders: set[Place] = set()
    verdicts: dict[type, bool] = {}
    for place in reversed(graph.order):
        kind = type(place.obj)
        if kind not in verdicts:
            verdicts[kind] = lightning_state.is_trainer(place.obj) or any(anatomy.is_from(place.obj, *w) for w in _WORK)
        if verdicts[kind] or place in holders:
            holders.add(place)
            holders.update([place.parent] if place.parent else [])
    return holders


def _absorb(found: list[Culprit]) -> list[Culprit]:
    """Fold a culprit into one above it whose change mends both."""
    at: dict[Place, list[Culprit]] = collections.defaultdict(list)
    for culprit in sorted(found, key=lambda culprit: culprit.source is not culprit.target):
        at[culprit.target].append(culprit)
    remaining = []
    for culprit in found:
        outer = None
        for place in culprit.target.lineage():
            for other in at.get(place, ()):
                if other is culprit:
                    break
                if _mends(other, culprit):
                    outer = other
                    break
        if outer:
            outer.inside += [culprit, *culprit.inside]
        else:
            remaining.append(culprit)
    return remaining


def _mends(outer: Culprit, inner: Culprit) -> bool:
    if "changes-itself" in (outer.kind, inner.kind) or (outer.kind in causes.WARNINGS) > (
        inner.kind in causes.WARNINGS
    ):
        return False
    if outer.kind == "refused-global":
        return inner.kind == outer.kind
    if outer.kind in ("too-deep", "reduce-cycle", "unpicklable"):
        return outer.target is outer.source or outer.is_handle or inner.target is outer.target
    if outer.kind == "failing-hook" and not definitions.has_users_hook(type(outer.target.obj)):
        return _is_library_made(inner) and inner.kind in causes.BY_NAME
    return inner.target is outer.target and outer.kind in ("failing-hook", "malformed", inner.kind)


def _is_library_made(culprit: Culprit) -> bool:
    source: Any = culprit.source.obj
    return not definitions.is_users(source if definitions.is_definition(source) else type(source))
