"""Tensors, views, iterators and other data that has an equivalent which can be sent."""

import collections.abc
import itertools
import os
import signal
import types
from typing import Any

from ddp_notebook._check import assigning
from ddp_notebook._check.advice import checkpoints
from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.child import isolation
from ddp_notebook._check.mending import patch
from ddp_notebook._check.mending.patch import PatchDraft
from ddp_notebook._check.objects import anatomy

_VIEWS = (collections.abc.KeysView, collections.abc.ValuesView, collections.abc.ItemsView)
_MOST_ITEMS, _MOST_SECONDS = 10_000, 2
_MOST_MAPS = 30_000  # Linux allows a process 65,530 memory maps, and each shared tensor takes one


def equivalent_form(obj: Any) -> str:
    for kinds, form in ((_VIEWS, "list({})"), (types.MappingProxyType, "dict({})"), (memoryview, "bytes({})")):
        if anatomy.is_a(obj, kinds):
            return form
    return ""


def equivalent(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    if not (form := equivalent_form(place.obj)):
        raise Cannot
    draft.put(place, form.format(place.path), "The same items, without the view.")


def iterator_form(obj: Any) -> str:
    """It is run to its end in a child, to see that it has one."""
    if type(obj) is not types.GeneratorType and type(obj).__module__ not in ("builtins", "itertools"):
        raise Cannot
    if not anatomy.lookup(type(obj), "__next__"):
        raise Cannot
    if not (pid := isolation.fork()):
        try:
            signal.alarm(_MOST_SECONDS)
            os._exit(sum(1 for _ in itertools.islice(obj, _MOST_ITEMS + 1)) > _MOST_ITEMS)
        finally:
            os._exit(1)
    if os.waitpid(pid, 0)[1]:
        raise Cannot
    return "iter(list({}))"


def finite_iterator(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    draft.put(place, iterator_form(place.obj).format(place.path), "The items that it has left, from a list.")
    for name, value in draft.workspace.names.items():
        if value is place.obj and name != place.path and not name.startswith("_"):
            draft.say("", f"{name} = {place.path}")
    draft.patch.is_first_step = True


def yaml_name(draft: PatchDraft, culprit: Culprit) -> None:
    if not anatomy.is_from(culprit.target.obj, "torch", "dtype"):
        raise Cannot
    represent = "lambda dumper, dtype: dumper.represent_str(str(dtype))"
    line = f"{draft.use('yaml')}.add_representer({draft.use('torch')}.dtype, {represent})"
    draft.say("YAML gets a dtype's name. The object keeps the dtype.", line)


def script_module(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    if not anatomy.is_from(place.obj, "torch.jit", "RecursiveScriptModule"):
        raise Cannot
    if any(anatomy.is_from(each.obj, "torch.optim", "Optimizer") for each in draft.graph.order):
        raise Cannot("An optimizer's copy would not have the copy's parameters. Script the module inside the rank.")
    recipe = f"{draft.use('torch')}.jit.load, ({draft.use('io')}.BytesIO(module.save_to_buffer()),)"
    line = f'vars({patch.own(place)})["__reduce_ex__"] = lambda protocol, module={place.path}: ({recipe})'
    draft.say("TorchScript travels in its own format.", line)


def detach(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    draft.put(place, f"{place.path}.detach()", "The same values, without the graph that made them.")


def clone(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    if not anatomy.is_from(place.obj, "torch", "Tensor") or place.obj.requires_grad:
        raise Cannot
    draft.put(place, f"{place.path}.clone()", "The same values, in memory of their own.")


def share_by_name(draft: PatchDraft, culprit: Culprit) -> None:
    if any(sum(uses.values()) > _MOST_MAPS for fault, _, uses in draft.graph.survey.excesses if fault is culprit.fault):
        raise Cannot("That is too many tensors to share in any way. Put them into a few large ones.")
    comment = "Share tensors by file name. That takes no descriptors, and keeps each until it has arrived."
    draft.say(comment, f'{draft.use("torch.multiprocessing")}.set_sharing_strategy("file_system")')


def resolve(draft: PatchDraft, culprit: Culprit) -> None:
    found = [place for place in culprit.source.children if anatomy.is_from(place.obj, "omegaconf", "Container")]
    if not found:
        raise Cannot
    lines = (f"{draft.use('omegaconf')}.OmegaConf.resolve({place.path})" for place in found)
    draft.say("Work the interpolations out here, where their resolvers are registered.", *lines)


def far_end_first(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    links = [name for name, value in anatomy.namespace(place.obj).items() if type(value) is type(place.obj)]
    if len(links) != 1:
        raise Cannot
    chain = f"{draft.helper('far_end_first')}({{}}, {links[0]!r})"
    value = f"{draft.helper('Call')}({draft.use('operator')}.getitem, {chain}, -1)"
    holder = place.parent
    if holder is None or place.step.attribute not in anatomy.namespace(holder.obj):
        raise Cannot
    draft.when_sent(holder, "The chain is sent from its far end.", patch.update(place.step.attribute, value))


def plain_form(draft: PatchDraft, culprit: Culprit) -> None:
    """Only in a checkpoint of plain containers. In a model, something would go on using the value."""
    place = culprit.target
    holders = [link for holder, _ in assigning.references(place) for link in holder.lineage()]
    form = checkpoints.plain_form(place.obj)
    if not holders or any(type(link.obj) not in (dict, list, tuple) for link in holders):
        raise Cannot
    if form == "str({})" and not anatomy.is_a(place.obj, os.PathLike):
        raise Cannot
    for module in ("torch", "omegaconf"):
        form = form.replace(f"{module}.", f"{draft.use(module)}.") if form.startswith(module) else form
    draft.put(place, form.format(place.path), "Plain data, which torch.load accepts.")
    draft.patch.is_first_step = True
