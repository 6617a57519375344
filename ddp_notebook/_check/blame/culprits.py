"""Moves each fault up to the object that a user would drop or replace."""

import argparse
import collections
import itertools
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ddp_notebook import _frameworks
from ddp_notebook._check.blame import causes
from ddp_notebook._check.blame.graph import Graph, GraphNode
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.objects.anatomy import PathStep
from ddp_notebook._check.objects.definitions import is_users_object
from ddp_notebook._check.survey import SendFault
from ddp_notebook._internals import torch_pickling

_PLAIN_HOLDERS = (tuple, list, dict, set, frozenset, collections.deque, types.MethodType, types.BuiltinMethodType)
_TRAINING = (
    ("torch.nn", "Module"),
    ("torch.optim", "Optimizer"),
    ("torch.utils.data", "Dataset"),
    ("torch.utils.data", "DataLoader"),
)
_KEEP_THEIR_KIND = frozenset({"held-lock", "started-threads", "shared-handle", "bad-descriptor", "refused-global"})
_LIBRARY_INTERNALS = (_KEEP_THEIR_KIND | causes.BY_NAME | {"unpicklable", "load-failure"}) - {
    "refused-global",
    "not-importable",
}

Edge = tuple[GraphNode, PathStep]


@dataclass
class Culprit:
    """`target` is what to change. `source` is what failed: the target, its class, or something inside it."""

    target: GraphNode
    source: GraphNode
    fault: SendFault
    kind: str
    inside: list["Culprit"] = field(default_factory=list)  # other faults that the same change mends
    is_handle: bool = False  # the target is a library's object, and its inner workings are what failed


def culprits(graph: Graph) -> list[Culprit]:
    faulty = [place for place in graph.order if place.visit.fault or place.visit.changed]
    sites = [entry for place in faulty for entry in _sites(place) if not _is_proxy_of_known(entry[0].target.obj, graph)]
    if not sites:
        return []
    holders = holders_of_training(graph)
    chains = [list(_library_owners(site, edge, holders)) for site, edge in sites]
    leaves: dict[GraphNode, set[GraphNode]] = collections.defaultdict(set)
    for (site, _), chain in zip(sites, chains, strict=True):
        for owner, _ in chain:
            leaves[owner].add(site.source)
    compiled = {place.anchor for place in graph.order if anatomy.is_from(place.obj, "torch.jit", "ScriptModule")}
    distinct: dict[tuple[GraphNode, GraphNode, str], Culprit] = {}
    for (site, _), chain in zip(sites, chains, strict=True):
        above = [owner for owner, step in chain if _is_replaced_whole(owner, step, site, len(leaves[owner]))]
        if compiled:  # a module by its class, and yet all of it is the compiler's
            above += [place for place in site.target.lineage() if place in compiled]
        if above and above[-1] is not site.target:
            site.target, site.is_handle = above[-1], True
            site.kind = site.kind if site.kind in _KEEP_THEIR_KIND else "unpicklable"
        distinct.setdefault((site.target, site.source, site.kind), site)
    return _absorb(list(distinct.values()))


def _sites(place: GraphNode) -> Iterator[tuple[Culprit, Edge | None]]:
    """One for each reference to a faulty object, since each holder may be a different thing to change."""
    visit = place.visit
    if visit.changed:
        yield Culprit(place.anchor, place, SendFault("changes-itself", ""), "changes-itself"), None
    if visit.fault is None:
        return
    kind = causes.kind_of(place.obj, visit.fault)
    if place.parent is None:
        yield Culprit(place, place, visit.fault, kind), None
        return
    references = place.inbound or [(place.parent, place.step)]
    visible = [(parent, step) for parent, step in references if not step.hidden and parent.anchor is parent]
    for edge in visible:
        yield Culprit(place, place, visit.fault, kind), edge
    # A hook that reaches an object which has a path of its own, as a hook's handle does, is mended along with it.
    if not visible or anatomy.is_a(place.obj, type):
        for parent, step in references:
            if step.hidden or parent.anchor is not parent:
                target = place if place.anchor is place and not anatomy.is_a(place.obj, type) else parent.anchor
                yield Culprit(target, place, visit.fault, kind), _edge_to(target)


def _is_proxy_of_known(obj: Any, graph: Graph) -> bool:
    """A weak proxy is sent as its referent, so it fails and is mended along with that."""
    if type(obj) not in weakref.ProxyTypes:
        return False
    try:
        referent = obj.__sizeof__.__self__
    except (AttributeError, ReferenceError):
        return False
    known = graph.places.get(id(referent))
    return known is not None and bool(known.visit.fault or known.visit.reduction)


def _edge_to(place: GraphNode) -> Edge | None:
    return (place.parent, place.step) if place.parent else None


def _library_owners(site: Culprit, edge: Edge | None, holders: set[GraphNode]) -> Iterator[Edge]:
    """The objects above a fault whose library put it there, from the nearest up."""
    if (
        site.kind not in _LIBRARY_INTERNALS
        or torch_pickling.is_tensor(site.target.obj)
        or is_users_object(site.source.obj)
    ):
        return
    while edge:
        owner, step = edge
        if not _is_plain_holder(owner.obj):
            if not _made_by_library(owner, step, holders):
                return
            yield edge
        edge = _edge_to(owner)


def _is_plain_holder(obj: object) -> bool:
    return anatomy.is_a(obj, _PLAIN_HOLDERS) and definitions.is_standard(type(obj))


def _maker(kind: type, name: str) -> type | None:
    """The class whose code gave an instance of `kind` this attribute; None if it was attached from outside."""
    if found := definitions.assigner(kind, name):
        return found
    if issubclass(kind, (types.SimpleNamespace, argparse.Namespace)):
        return None
    caches = anatomy.lookup(kind, "__getattr__") and (
        definitions.is_standard(kind) or not anatomy.lookup(kind, "__getitem__")
    )
    return kind if name.startswith("_") or (name and caches) else None


def _made_by_library(owner: GraphNode, step: PathStep, holders: set[GraphNode]) -> bool:
    kind, name = type(owner.obj), step.attribute
    if definitions.is_definition(owner.obj):
        return not definitions.is_users(owner.obj)
    maker = _maker(kind, name)
    if maker is None or definitions.is_users(maker) or definitions.package_of(maker) == "collections":
        return False
    if definitions.is_standard(maker):
        return True
    if owner.visit.fault and not anatomy.is_from(owner.obj, "torch.nn", "Module"):
        return True
    return not (owner in holders or definitions.takes_argument(kind, name))


def _is_replaced_whole(owner: GraphNode, step: PathStep, site: Culprit, leaves: int) -> bool:
    """Whether a user would replace the owner as a whole, and not reach into it."""
    if owner.visit.fault or leaves > 1 or definitions.is_definition(owner.obj):
        return True
    if definitions.is_standard(_maker(type(owner.obj), step.attribute) or type(owner.obj)):
        return True
    source = site.source.obj
    detachable = definitions.is_definition(source) or definitions.package_of(type(source)) == "weakref"
    return step.attribute.startswith("_") and not detachable


def holders_of_training(graph: Graph) -> set[GraphNode]:
    """The places that are, or contain, the user's training: nobody would drop those."""
    holders: set[GraphNode] = set()
    verdicts: dict[type, bool] = {}
    for place in reversed(graph.order):
        kind = type(place.obj)
        if kind not in verdicts:
            verdicts[kind] = bool(_frameworks.of_trainer(kind)) or any(
                anatomy.is_from(place.obj, *w) for w in _TRAINING
            )
        if verdicts[kind] or place in holders:
            holders.add(place)
            holders.update([place.parent] if place.parent else [])
    return holders


def _absorb(found: list[Culprit]) -> list[Culprit]:
    """Fold a culprit into one at or above it whose change mends both."""
    found = _without_passed_on(found)
    at: dict[GraphNode, list[Culprit]] = collections.defaultdict(list)
    for culprit in sorted(found, key=_precedence):
        at[culprit.target].append(culprit)
    remaining = []
    for culprit in found:
        above = [place for place in culprit.target.lineage() if place in at]
        candidates = itertools.chain.from_iterable(at[place] for place in reversed(above))
        outer = next(other for other in candidates if other is culprit or _mends(other, culprit))
        if outer is not culprit:
            outer.inside.append(culprit)
        else:
            remaining.append(culprit)
    return remaining


def _precedence(culprit: Culprit) -> tuple[bool, ...]:
    """Among the faults of one target, the first is the one to tell."""
    return culprit.kind in causes.WARNINGS, culprit.fault.stage == "load", culprit.source is not culprit.target


def _without_passed_on(found: list[Culprit]) -> list[Culprit]:
    """A hook that serializes a part by itself only passes on that part's error."""
    if not any(culprit.kind == "failing-hook" for culprit in found):
        return found
    beneath = {(place, c.fault.error) for c in found if c.kind != "failing-hook" for place in c.target.lineage()}
    return [c for c in found if c.kind != "failing-hook" or (c.target, c.fault.error) not in beneath]


def _mends(outer: Culprit, inner: Culprit) -> bool:
    same = inner.target is outer.target
    if "changes-itself" in (outer.kind, inner.kind) or (outer.kind in causes.WARNINGS) > (
        inner.kind in causes.WARNINGS
    ):
        return False
    if outer.kind == "refused-global":
        return inner.kind == outer.kind
    if outer.is_handle or outer.kind in ("too-deep", "reduce-cycle"):
        return same or outer.kind != "too-deep" or inner.kind == outer.kind
    if outer.kind == "unpicklable":
        return same or outer.target is outer.source
    if outer.kind == "failing-hook" and not definitions.has_users_hook(outer.target.obj):
        return same or _comes_with_refusal(outer, inner)
    return same and (inner.is_handle or outer.kind in ("failing-hook", "malformed", inner.kind))


def _comes_with_refusal(outer: Culprit, inner: Culprit) -> bool:
    """A library that makes an object refuse also puts its machinery inside, and treats the object's parts alike."""
    if inner.kind == "failing-hook":
        return inner.fault.error == outer.fault.error
    if is_users_object(inner.source.obj):
        return False
    hook = anatomy.lookup(type(outer.target.obj), "__deepcopy__") or anatomy.lookup(
        type(outer.target.obj), "__getstate__"
    )
    library = str(getattr(hook, "__module__", "")).partition(".")[0]
    return inner.kind in causes.BY_NAME or (
        inner.is_handle and definitions.package_of(type(inner.target.obj)) == library
    )
