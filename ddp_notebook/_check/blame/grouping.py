"""Joins culprits that are one thing to change, and lists their paths."""

import collections
import itertools
import types
from collections.abc import Iterator

from ddp_notebook._check.blame import causes
from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.blame.graph import Graph, GraphNode
from ddp_notebook._check.objects import anatomy, definitions

_MANY = 20  # culprits in one container, beyond which the container is what to change
_MOST_PATHS = 100
_FEW_KEYS = 8
_HELD = frozenset({"unpicklable", "non-leaf-tensor", "temporary-tensor", "local-definition", "misnamed"})
_MISSING_THERE = frozenset({"cell-definition", "main-guard", "not-importable"})
_IN_A_CLASS = frozenset(
    {"failing-hook", "load-failure", "run-time-state", "malformed", "changes-itself", "crash", *causes.UNDECIDED}
)


def group(culprits: list[Culprit]) -> list[list[Culprit]]:
    leaders = list(range(len(culprits)))

    def leader(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = number = leaders[leaders[number]]
        return number

    patterns: dict[GraphNode, int] = {}
    first: dict[tuple[object, ...], int] = {}
    at = {(culprit.target, culprit.kind): culprit for culprit in culprits}
    for number, culprit in enumerate(culprits):
        for key in _likenesses(culprit, patterns, at):
            one, other = sorted((leader(first.setdefault(key, number)), leader(number)))
            leaders[other] = one
    groups = collections.defaultdict(list)
    for number, culprit in enumerate(culprits):
        groups[leader(number)].append(culprit)
    return [sorted(members, key=lambda culprit: culprit.kind != "failing-hook") for members in groups.values()]


def _likenesses(
    culprit: Culprit, patterns: dict[GraphNode, int], at: dict[tuple[GraphNode, str], Culprit]
) -> Iterator[tuple[object, ...]]:
    target, source, kind = culprit.target, culprit.source.obj, culprit.kind
    yield "pattern", kind, _pattern(target, patterns), type(target.obj)
    if kind in causes.BY_NAME or (kind == "refused-global" and culprit.fault.detail):
        yield "definition", kind, source.__code__ if type(source) is types.FunctionType else id(source)
    if kind in _MISSING_THERE:  # a definition moves to a module along with those that it uses
        yield "module", kind, [place for place in target.lineage() if (place, kind) in at][-1]
    if kind == "not-importable":
        yield "module", kind, culprit.fault.detail.partition(".")[0] or target
    if kind in _IN_A_CLASS and not anatomy.is_a(source, (*anatomy.CONTAINERS, types.MethodType)):
        yield "class", kind, anatomy.lookup(type(source), culprit.fault.function) or type(source)
    if kind == "failing-hook":
        yield "owner", target
    owner = target.parent
    if owner and target.step.attribute and not definitions.is_definition(owner.obj):
        if kind == "local-definition" and anatomy.is_a(owner.obj, collections.defaultdict):
            nested = itertools.takewhile(lambda place: anatomy.is_a(place.obj, dict), owner.lineage())
            yield "factory", [place for place in nested if anatomy.is_a(place.obj, collections.defaultdict)][-1]
        is_leftover = kind == "non-leaf-tensor" or (
            kind == "local-definition" and not definitions.is_users_object(source)
        )
        if is_leftover and not definitions.is_standard(type(owner.obj)):
            yield "leftovers", kind, owner
        own_class = definitions.is_users(type(owner.obj))
        is_module = anatomy.is_from(owner.obj, "torch.nn", "Module")
        if own_class or is_module:
            yield "attribute", kind, own_class and type(owner.obj), target.step.attribute, type(target.obj)
        if is_module and anatomy.is_from(target.obj, "torch.nn", "Parameter"):
            yield "parameters", kind, culprit.fault.error
        # What a class makes for itself, one __getstate__ leaves out.
        if (kind == "unpicklable" and own_class and (owner, "failing-hook") in at) or (
            kind == "unpicklable" and own_class and owner.parent and _makes(owner, target)
        ):
            yield "owner", owner


def _makes(owner: GraphNode, part: GraphNode) -> bool:
    kind, name = type(owner.obj), part.step.attribute
    return definitions.assigner(kind, name) is not None and not definitions.takes_argument(kind, name)


def _pattern(place: GraphNode, patterns: dict[GraphNode, int]) -> int:
    """Equal for paths that differ only in their indices and keys."""
    unknown = []
    for link in place.lineage():
        if link in patterns:
            break
        unknown.append(link)
    for link in reversed(unknown):
        parent, name = link.parent, link.step.attribute
        # The few keys of a root dictionary name unrelated things, as attributes do.
        if (
            parent
            and not parent.parent
            and not name
            and anatomy.is_a(parent.obj, dict)
            and len(parent.children) <= _FEW_KEYS
        ):
            name = link.step.after
        if parent and not parent.parent and parent.visit.parts == ():
            name = link.step.after
        patterns[link] = hash((patterns[parent], name, name and id(type(parent.obj)))) if parent else 0
    return patterns[place]


def paths(members: list[Culprit]) -> list[str]:
    """The path of each member, then the other references that would have to go with it."""
    targets = list(dict.fromkeys(culprit.target for culprit in members))
    crowds = collections.Counter(target.parent for target in targets if not target.step.attribute)
    shown = (target.parent if target.parent and crowds[target.parent] > _MANY else target for target in targets)
    found = [place.path for place in list(dict.fromkeys(shown))[:_MOST_PATHS]]
    if len(targets) <= _MANY and members[0].kind in _HELD:
        found += [path for target in targets for path in _aliases(target)]
    return list(dict.fromkeys(found))[:_MOST_PATHS]


def _aliases(target: GraphNode) -> Iterator[str]:
    by_shortcut = (target.parent, target.step) not in target.inbound
    for parent, step in target.inbound[:_MANY]:
        if step.hidden or parent.anchor is not parent or target in parent.lineage():
            continue
        private = any(link.attribute.startswith("_") for link in (step, *(place.step for place in parent.lineage())))
        if not (private and (by_shortcut or not definitions.is_users(type(parent.obj)))):
            yield step.apply(parent.path)


def exceeded_limits(graph: Graph) -> Iterator[list[Culprit]]:
    """For a limit that only the sum exceeds: the largest collections, until the rest would fit."""
    for fault, room, uses in graph.survey.exceeded_limits:
        totals: collections.Counter[GraphNode] = collections.Counter()
        for place in reversed(graph.order):
            totals[place] += uses.get(id(place.obj), 0)
            if place.parent:
                totals[place.parent] += totals[place]
        heaps, pending = [], [graph.root]
        while pending:
            place = pending.pop()
            large = [child for child in place.children if child.anchor is child and totals[child] * 5 > totals[place]]
            is_model = anatomy.is_from(place.obj, "torch.nn", "Module") and len(large) != 1
            if not is_model and sum(totals[child] for child in large) * 2 > totals[place]:
                pending += large
            else:
                heaps.append(place)
        heaps.sort(key=lambda place: -totals[place])
        over, chosen = totals[graph.root] - room, heaps[:1]
        for place in heaps[1:]:
            if sum(totals[other] for other in chosen) < over:
                chosen.append(place)
        yield [Culprit(place, place, fault, fault.cause) for place in chosen]
