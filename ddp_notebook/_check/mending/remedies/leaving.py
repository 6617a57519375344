"""The last resort for what belongs to this process and cannot be made again: it stays here."""

import dis
import functools
import itertools
import types

from ddp_notebook._check import assigning
from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame import culprits
from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.blame.graph import GraphNode
from ddp_notebook._check.mending.patch import PatchDraft
from ddp_notebook._check.objects import anatomy, definitions


def _require_resource(draft: PatchDraft, place: GraphNode) -> None:
    obj = place.obj
    is_data = anatomy.is_from(obj, "torch", "Tensor") or anatomy.is_a(obj, (*anatomy.CONTAINERS, types.MethodType))
    if place.parent is None or is_data or definitions.is_definition(obj) or definitions.is_users(type(obj)):
        raise Cannot
    if place in culprits.holders_of_work(draft.graph):
        raise Cannot


def share(draft: PatchDraft, culprit: Culprit) -> None:
    """A deep copy stays in this process, where it can use the same one."""
    place = culprit.target
    _require_resource(draft, place)
    if any(each.name != "deepcopy" for each in draft.workspace.transports) or anatomy.lookup(
        type(place.obj), "__next__"
    ):
        raise Cannot
    comment = f"Copies use the same {definitions.name_of(place.obj)}."
    draft.in_copies(place, comment, f"{draft.helper('Call')}(lambda same={{}}: same)")


def leave_behind(draft: PatchDraft, culprit: Culprit) -> None:
    place, name = culprit.target, definitions.name_of(culprit.target.obj)
    _require_resource(draft, place)
    if not anatomy.is_from(place.obj, "torch.distributed", "ProcessGroup"):  # None means the default group
        for holder, step in assigning.references(place):
            if place not in holder.lineage() and (user := _user_of(holder, step.attribute)):
                raise Cannot(f"{user} uses it, so the copy cannot go without. Make the {name} inside the rank.")
    comment = f"The {name} stays here. Copies have None, so make one there if it is needed."
    draft.patch.caveat = f"Copies have None in place of {place.path}."
    try:
        draft.in_copies(place, comment, "None")
    except Cannot:
        draft.patch.lines.clear()
        draft.patch.helpers.clear()
        draft.send_as(place, comment, "type(None)")


def _user_of(holder: GraphNode, attribute: str) -> str:
    """The method or function that would fail on None."""
    while not attribute and holder.parent:
        holder, attribute = holder.parent, holder.step.attribute
    if definitions.is_definition(holder.obj) or type(holder.obj) is functools.partial:
        return definitions.name_of(holder.obj)
    kind: type = type(holder.obj)
    return _reader(kind, attribute)


@functools.cache
def _reader(kind: type, attribute: str) -> str:
    found = ""
    for method in (method for base in kind.__mro__ for method in definitions.methods(base)):
        if method.__name__ in ("__init__", "__post_init__", "__del__"):
            continue
        steps = [step for step in dis.get_instructions(method) if step.opname != "TO_BOOL"]
        uses = [
            after
            for step, after in itertools.pairwise(steps)
            if step.opname.startswith("LOAD_") and step.argval == attribute
        ]
        is_optional = any(
            "JUMP" in after.opname or (after.opname == "LOAD_CONST" and after.argval is None) for after in uses
        )
        if uses and not is_optional:
            found = found or f"{definitions.name_of(kind)}.{method.__name__}"
    return found
