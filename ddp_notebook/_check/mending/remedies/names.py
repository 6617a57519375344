"""Functions and classes that the other side cannot find by their names."""

import os
import sys
import types

from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame import causes
from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.mending import closures, moving, source, values
from ddp_notebook._check.mending.patch import PatchDraft
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.transports import importability
from ddp_notebook._code import sources


def _expression(draft: PatchDraft, culprit: Culprit) -> str:
    """One that gives the definition itself."""
    definition, target = culprit.source.obj, culprit.target
    name = causes.qualified_name(definition)
    if draft.workspace.names.get(name) is definition:
        return name
    if target.anchor is target and definition is type(target.obj):
        return f"type({target.path})"
    if culprit.source.anchor is not culprit.source:
        raise Cannot
    return culprit.source.path


def publish(draft: PatchDraft, culprit: Culprit) -> None:
    definition = culprit.source.obj
    if (
        not definitions.is_users_object(definition)
        and getattr(definition, "__module__", "") not in sources.MAIN_MODULES
    ):
        raise Cannot
    outer, _, inner = causes.qualified_name(definition).partition(".")
    if inner and "<" not in inner and anatomy.is_a(draft.workspace.names.get(outer), type):
        name = moving.move(draft, draft.workspace.names[outer])
        draft.from_module(name)
        draft.say("It moves along with its class.", f"{outer}.{inner}.__module__ = {draft.module.name!r}")
        return
    if type(definition) is types.FunctionType and not (bound_as := _notebook_name(draft, definition)):
        name, bound, defaults = closures.hoist(draft, culprit.source, binds_globals=False)
        if bound or defaults:
            raise Cannot
    else:
        name = moving.move(draft, definition, bound_as if type(definition) is types.FunctionType else "")
    draft.from_module(name)
    draft.patch.published[name] = draft.module.entries[name].live or _expression(draft, culprit)
    draft.patch.is_first_step = True


def _notebook_name(draft: PatchDraft, function: types.FunctionType) -> str:
    """The name that a `def` at the top level gave it, perhaps through a decorator."""
    names = [name for name, value in draft.workspace.names.items() if value is function]
    return next((name for name in (*names, function.__qualname__) if source.behind(function, name)), "")


def replace(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.source
    if type(place.obj) is not types.FunctionType or _notebook_name(draft, place.obj):
        raise Cannot
    name, bound, defaults = closures.hoist(draft, place, binds_globals=True)
    arguments = [place.path, draft.from_module(name)]
    arguments += [repr(bound)] * bool(bound) + [f"defaults={defaults!r}"] * bool(defaults)
    comment = "It runs as before here. Copies get the same code under a name, with the values that it uses by then."
    draft.put(place, f"{draft.helper('SendableFunction')}({', '.join(arguments)})", comment)
    draft.patch.is_first_step = True


def alias(draft: PatchDraft, culprit: Culprit) -> None:
    """A module has it under another name than its own, as after a decorator without `functools.wraps`."""
    definition = culprit.source.obj
    if not definitions.is_definition(definition):
        raise Cannot
    modules = [definition.__module__]
    if type(definition) is types.FunctionType:
        inner = anatomy.captured(definition).values()
        modules += [each.__module__ for each in inner if type(each) is types.FunctionType]
    for module in (each for each in modules if each not in sources.MAIN_MODULES):
        for name, value in anatomy.namespace(sys.modules.get(module)).items():
            if value is definition and not importability.missing(module, name, inherits=True):
                path = _expression(draft, culprit)
                lines = [f"{path}.__module__ = {module!r}"] * (module != definition.__module__)
                draft.say("Send it by the name that its module has for it.", *lines, f"{path}.__qualname__ = {name!r}")
                return
    raise Cannot


def unpatch(draft: PatchDraft, culprit: Culprit) -> None:
    """A learning-rate scheduler wraps its optimizer's `step`, only to warn of calls in the wrong order."""
    place = culprit.source
    if not (place.parent and anatomy.namespace(place.obj).get("_wrapped_by_lr_sched")):
        raise Cannot
    comment = "A scheduler patched this method, only to count its calls. Copies get the plain one."
    draft.when_sent(place.parent, place.step.attribute, comment)


def unbind(draft: PatchDraft, culprit: Culprit) -> None:
    """A method is sent as its object and its name, which a function that was bound by hand does not have there."""
    place = culprit.source
    if type(place.obj) is not types.MethodType:
        raise Cannot
    value = f"{draft.use('functools')}.partial({place.path}.__func__, {place.path}.__self__)"
    draft.put(place, value, "The same function and object, without the lookup by name.")
    draft.patch.is_first_step = True


def newer(draft: PatchDraft, culprit: Culprit) -> None:
    old, target = culprit.source.obj, culprit.target
    new = causes.named(old)
    name = causes.qualified_name(new)
    if draft.workspace.names.get(name) is not new:
        name = values.expression(new, draft.use)
    comment = f"{definitions.name_of(new)} was defined again, with the same code. Use the new definition."
    if old is type(target.obj):
        draft.say(comment, f"{target.path}.__class__ = {name}")
    else:
        draft.put(culprit.source, name, comment)
    draft.patch.is_first_step = True


def extend_path(draft: PatchDraft, culprit: Culprit) -> None:
    module = culprit.fault.detail or str(getattr(culprit.source.obj, "__module__", ""))
    file = anatomy.namespace(sys.modules.get(module)).get("__file__")
    if not file or not os.path.isfile(file):
        raise Cannot
    if all(each.sends_code or not each.starts_afresh for each in draft.workspace.transports):
        package = f"{draft.use('sys')}.modules[{module.partition('.')[0]!r}]"
        draft.say("Send the module's code along.", f"{draft.use('cloudpickle')}.register_pickle_by_value({package})")
        return
    folder = importability.folder_of(module, file)
    draft.say(
        f"A new process inherits this path, and finds {module} on it.", f"{draft.use('sys')}.path.append({folder!r})"
    )
