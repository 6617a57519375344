"""Classes whose instances go or arrive wrongly by the usual route."""

import collections
import types
from typing import Any

from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.blame.graph import GraphNode
from ddp_notebook._check.mending import values
from ddp_notebook._check.mending.patch import PatchDraft
from ddp_notebook._check.mending.remedies import data
from ddp_notebook._check.objects import anatomy, definitions

_BASES = (collections.OrderedDict, dict, list, set)


def _reduce(draft: PatchDraft, place: GraphNode, comment: str, value: str) -> None:
    """`value` is an expression in `self`."""
    kind, name = type(place.obj), definitions.name_of(place.obj)
    if place.anchor is not place:
        raise Cannot
    owner = name if draft.workspace.names.get(name) is kind else f"type({place.path})"
    draft.say(comment, f"{owner}.__reduce_ex__ = lambda self, protocol: ({value})")
    if "__deepcopy__" in vars(kind) and any(each.name == "deepcopy" for each in draft.workspace.transports):
        draft.say(comment, f"{owner}.__deepcopy__ = None")


def exception(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.source
    if not anatomy.is_a(place.obj, BaseException):
        raise Cannot
    comment = "Copies are made without calling __init__, which takes other arguments than `args`."
    if definitions.is_users(type(place.obj)):
        _reduce(draft, place, comment, "BaseException.__new__, (type(self), *self.args), vars(self)")
    else:
        draft.send_as(place, comment, "(BaseException.__new__, (type(it), *it.args), vars(it))")


def _native_base(kind: type) -> type:
    """The built-in class beneath a class whose instances are no more than their attributes and items."""
    base = next(each for each in kind.__mro__ if each in _BASES or not each.__flags__ & anatomy.HEAP_TYPE)
    if not definitions.is_users(kind) or base not in (object, *_BASES) or not anatomy.lookup(kind, "__dict__"):
        raise Cannot
    if any(vars(each).get("__slots__") for each in kind.__mro__):
        raise Cannot
    return base


def hashed_early(draft: PatchDraft, culprit: Culprit) -> None:
    if culprit.fault.function not in ("__hash__", "__eq__"):
        raise Cannot
    members = [*culprit.source.children, *(place for _, place in culprit.source.links)]
    for place in members:
        kind = type(place.obj)
        if definitions.users_method(kind, "__hash__") and _native_base(kind) is object:
            methods = (definitions.users_method(kind, name) for name in ("__hash__", "__eq__"))
            read = {name for method in methods if method for name in method.__code__.co_names}
            early = ", ".join(f"{name!r}: self.{name}" for name in anatomy.namespace(place.obj) if name in read)
            value = f"{draft.helper_there('rebuild')}, (type(self), {{{early}}}), self.__dict__"
            _reduce(draft, place, "A copy gets what its hash needs first, before it is put into anything.", value)
            return
    raise Cannot


def plain_state(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.source
    kind = type(place.obj)
    base = _native_base(kind)
    comment = f"Each {definitions.name_of(kind)} travels as its attributes, past its own methods."
    if base is not object:
        items = "list(dict.items(self))" if base is dict else f"list({base.__name__}.__iter__(self))"
        if base is collections.OrderedDict:
            items = "list(self.items())"
        spelled = values.expression(base, draft.use)
        value = f"{draft.helper_there('rebuild_container')}, (type(self), {spelled}, {items}, vars(self))"
    elif definitions.users_method(kind, "__setstate__", "__getattr__", "__getattribute__"):
        value = f"{draft.helper_there('rebuild')}, (type(self), vars(self))"
    else:
        value = "object.__new__, (type(self),), vars(self)"
    _reduce(draft, place, comment, value)


def injected(draft: PatchDraft, culprit: Culprit) -> None:
    """Its `__getstate__` adds an iterator or a view."""
    place, kind = culprit.target, type(culprit.source.obj)
    if culprit.source.anchor is culprit.source or not definitions.users_method(type(place.obj), "__getstate__"):
        raise Cannot
    state = place.visit.reduction.value()[2]
    keys = [key for key, value in state.items() if type(value) is kind] if type(state) is dict else []
    if not keys:
        raise Cannot
    for key in keys:
        form = "iter(list(it))" if data.is_finite_iterator(state[key]) else data.equivalent_form(state[key])
        draft.when_sent(place, key, "Its __getstate__ gives something that has a plain equivalent.", form)


def submodule(draft: PatchDraft, culprit: Culprit) -> None:
    """Cloudpickle sends the submodules that a function mentions, and fails on one of a class of its own."""
    if not anatomy.is_a(culprit.source.obj, types.ModuleType) or type(culprit.source.obj) is types.ModuleType:
        raise Cannot
    recipe = f"({draft.use('importlib')}.import_module, (it.__name__,))"
    for place in draft.graph.order:
        if anatomy.is_a(place.obj, types.ModuleType) and place.visit.fault and place.anchor is culprit.target:
            line = f"{draft.helper('send_as')}({draft.use('sys')}.modules[{place.obj.__name__!r}], lambda it: {recipe})"
            draft.say("The other side imports these, as it does any other module.", line)


def parametrized(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.source
    if "parametrizations" not in anatomy.namespace(place.obj).get("_modules", ()):
        raise Cannot
    value = f"{draft.helper_there('new_parametrized')}, (type(self).__base__, list(self.parametrizations)), vars(self)"
    _reduce(draft, place, "The layer's class is made again on the other side, and keeps its parametrization.", value)


def generic(draft: PatchDraft, culprit: Culprit) -> None:
    """Pydantic makes a class for each `Model[int]`."""
    place, kind = culprit.target, culprit.source.obj
    made: Any = vars(kind).get("__pydantic_generic_metadata__") if kind is type(place.obj) else None
    if not (made and made["origin"]):
        raise Cannot
    arguments = "tuple(type(self).__pydantic_generic_metadata__[key] for key in ('origin', 'args'))"
    value = f"{draft.helper_there('new_generic')}, {arguments}, self.__getstate__()"
    _reduce(draft, place, f"{definitions.name_of(kind)} is made again on the other side.", value)
    draft.patch.is_first_step = True
