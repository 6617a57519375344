"""Tensors, views, iterators and other data that has an equivalent which can be sent."""

import collections.abc
import itertools
import os
import signal
import types
from typing import Any

from ddp_notebook._check.advice import tensors
from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.child import isolation
from ddp_notebook._check.mending import patch, values
from ddp_notebook._check.mending.patch import PatchDraft
from ddp_notebook._check.objects import anatomy
from ddp_notebook._internals import torch_pickling

_VIEWS = (collections.abc.KeysView, collections.abc.ValuesView, collections.abc.ItemsView)
_MOST_ITEMS, _MOST_SECONDS = 10_000, 2
_MOST_MAPS = 30_000  # Linux allows a process 65,530 memory maps, and each shared tensor takes one


def _plain_type(obj: Any) -> str:
    for kinds, name in ((_VIEWS, "list"), (types.MappingProxyType, "dict"), (memoryview, "bytes")):
        if anatomy.is_a(obj, kinds):
            return name
    raise Cannot


def equivalent_form(obj: Any) -> str:
    return f"{_plain_type(obj)}(it)"


def equivalent(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    recipe = f"({_plain_type(place.obj)}, ({equivalent_form(place.obj)},))"
    draft.send_as(place, "It stays a view here. Copies get its items.", recipe)


def is_finite_iterator(obj: Any) -> bool:
    """It is run to its end in a child, to see that it has one."""
    if type(obj).__module__ not in ("builtins", "itertools") or not anatomy.lookup(type(obj), "__next__"):
        return False
    if not (pid := isolation.fork()):
        try:
            signal.alarm(_MOST_SECONDS)
            os._exit(sum(1 for _ in itertools.islice(obj, _MOST_ITEMS + 1)) > _MOST_ITEMS)
        finally:
            os._exit(1)
    return not os.waitpid(pid, 0)[1]


def finite_iterator(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    if not is_finite_iterator(place.obj):
        raise Cannot
    draft.put(place, f"{draft.helper('SendableIterator')}({place.path})", "Copies get the items that it has left.")
    for name, value in draft.workspace.names.items():
        if value is place.obj and name != place.path and not name.startswith("_"):
            draft.say("", f"{name} = {place.path}")
    draft.patch.caveat = f"Sending {place.path} works out all the items that it has left, for both sides."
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
    recipe = f"({draft.use('torch')}.jit.load, ({draft.use('io')}.BytesIO(it.save_to_buffer()),))"
    draft.send_as(place, "TorchScript travels in its own format.", recipe)


def without_graph(draft: PatchDraft, culprit: Culprit) -> None:
    place, comment = culprit.target, "It keeps its graph here. Copies get its values."
    if torch_pickling.views_a_leaf(place.obj):
        comment = "It stays tied to its parameter, and each copy to the parameter's copy."
    elif reader := tensors.relied_on_by(place):
        raise Cannot(f"{reader} uses it, and a copy would learn nothing through it. Compute it in forward.")
    try:
        draft.in_copies(place, comment, f"{draft.helper('WithoutGraph')}(it)")
    except Cannot:
        draft.say(comment, f"{draft.helper('send_without_graph')}({patch.path_of(place)})")


def clone(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    if not anatomy.is_from(place.obj, "torch", "Tensor") or place.obj.requires_grad:
        raise Cannot
    draft.in_copies(place, "Copies get the same values, in memory of their own.", "it.clone()")
    if any(each.name == "spawn" for each in draft.workspace.transports):
        share_by_name(draft, culprit)  # or that memory would be freed before it arrives


def share_by_name(draft: PatchDraft, culprit: Culprit) -> None:
    if any(
        sum(uses.values()) > _MOST_MAPS
        for fault, _, uses in draft.graph.survey.exceeded_limits
        if fault is culprit.fault
    ):
        raise Cannot("That is too many tensors to share in any way. Put them into a few large ones.")
    comment = "Share tensors by file name. That takes no descriptors, and keeps each until it has arrived."
    draft.say(comment, f'{draft.use("torch.multiprocessing")}.set_sharing_strategy("file_system")')


def resolve(draft: PatchDraft, culprit: Culprit) -> None:
    found = [place for place in culprit.source.children if anatomy.is_from(place.obj, "omegaconf", "Container")]
    if not found:
        raise Cannot
    for place in found:
        comment = "Copies get the interpolations worked out, since their resolvers are registered only here."
        draft.send_as(place, comment, f"{draft.helper('resolved')}(it)")


def far_end_first(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    links = [name for name, value in anatomy.namespace(place.obj).items() if type(value) is type(place.obj)]
    if len(links) != 1:
        raise Cannot
    chain = f"{draft.helper('far_end_first')}(it, {links[0]!r})"
    value = f"{draft.helper('CallOnArrival')}({draft.use('operator')}.getitem, {chain}, -1)"
    holder = place.parent
    if holder is None or place.step.attribute not in anatomy.namespace(holder.obj):
        raise Cannot
    draft.when_sent(holder, place.step.attribute, "The chain is sent from its far end.", value)


def allow(draft: PatchDraft, culprit: Culprit) -> None:
    """Classes, and what NumPy rebuilds its arrays with. Any other function could run what a file tells it to."""
    allowed = []
    for each in (culprit, *culprit.inside):
        obj = each.source.obj
        if anatomy.is_a(obj, (types.FunctionType, types.BuiltinFunctionType)):
            if not str(obj.__module__).startswith("numpy."):
                raise Cannot
        elif not anatomy.is_a(obj, type):
            obj = type(obj)
        allowed.append(obj)
        if any(anatomy.is_from(each.target.obj, "numpy", name) for name in ("ndarray", "generic")):
            allowed.append(type(each.target.obj.dtype))
    named = {id(value): name for name, value in draft.workspace.names.items() if not name.startswith("_")}
    spelled = dict.fromkeys(named.get(id(each)) or values.expression(each, draft.use) for each in allowed)
    line = f"{draft.use('torch')}.serialization.add_safe_globals([{', '.join(spelled)}])"
    draft.say("Let torch.load rebuild these. Run this wherever the file is loaded.", line)
    draft.patch.caveat = "Each process that loads the file needs its add_safe_globals line too."
