"""The last resort for what belongs to this process and cannot be made again: it stays here."""

import functools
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
    if place in culprits.holders_of_training(draft.graph):
        raise Cannot


def share(draft: PatchDraft, culprit: Culprit) -> None:
    """A deep copy stays in this process, where it can use the same one."""
    place = culprit.target
    _require_resource(draft, place)
    if any(each.name != "deepcopy" for each in draft.workspace.transports) or anatomy.lookup(
        type(place.obj), "__next__"
    ):
        raise Cannot
    draft.send_as(place, f"Copies use the same {definitions.name_of(place.obj)}.", "(lambda: it, ())")


def leave_behind(draft: PatchDraft, culprit: Culprit) -> None:
    place, name = culprit.target, definitions.name_of(culprit.target.obj)
    _require_resource(draft, place)
    if not anatomy.is_from(place.obj, "torch.distributed", "ProcessGroup"):  # None means the default group
        for holder, step in assigning.references(place):
            if place not in holder.lineage() and (user := _user_of(holder, step.attribute)):
                raise Cannot(f"{user} uses it, so the copy cannot go without. Make the {name} inside the rank.")
    draft.patch.caveat = f"Copies have None in place of {place.path}."
    recipe = "(type(None), ())"
    is_for_spawn = any(each.name == "spawn" for each in draft.workspace.transports)
    if definitions.package_of(type(place.obj)) == "multiprocessing" and not is_for_spawn:  # which still passes it
        recipe = f"it.__reduce_ex__(2) if {draft.use('multiprocessing.context')}.get_spawning_popen() else {recipe}"
    draft.send_as(place, f"The {name} stays here. Copies have None, so make one there if it is needed.", recipe)


def _user_of(holder: GraphNode, attribute: str) -> str:
    """The method or function that would fail on None."""
    while not attribute and holder.parent:
        holder, attribute = holder.parent, holder.step.attribute
    if definitions.is_definition(holder.obj) or type(holder.obj) is functools.partial:
        return definitions.name_of(holder.obj)
    kind: type = type(holder.obj)
    return definitions.reader(kind, attribute)
