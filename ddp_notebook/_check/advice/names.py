"""Functions and classes that are sent by name, where the name does not lead back to them."""

import os
import sys
import types
from typing import Any

from ddp_notebook._check.advice.case import Advice, Case, code, listing, titled
from ddp_notebook._check.blame import causes
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.transports import importability
from ddp_notebook._code import sources
from ddp_notebook._findings import Location

_MOST = 10


def _definitions(case: Case) -> list[Any]:
    everyone = (inner for culprit in case.members[:1000] for inner in (culprit, *culprit.inside))
    found = {id(culprit.source.obj): culprit.source.obj for culprit in everyone if culprit.kind == case.first.kind}
    return list(found.values())[:_MOST]


def _locations(case: Case) -> tuple[Location | None, ...]:
    return tuple(definitions.locate(each, superseded=case.first.kind == "redefined") for each in _definitions(case))


def _subject(case: Case) -> str:
    """The start of a sentence about the definition, seen from the culprit."""
    name = titled(case.source, superseded=case.first.kind == "redefined")
    if case.source is type(case.obj):
        return f"Its class {name}"
    noun = "class" if anatomy.is_a(case.source, type) else "function"
    return f"The {noun} {name}" if case.source is case.obj else f"The {noun} {name}, which its pickled state names,"


def _in_trials(case: Case) -> str:
    return " Cloudpickle can send it, so it works in %ddp_trial." if case.by_value else ""


def _local(case: Case) -> Advice:
    source, name = case.source, definitions.name_of(case.source)
    outer = causes.qualified_name(source).rpartition(".<locals>")[0].replace(".<locals>", "")
    if name == "<lambda>":
        place = definitions.locate(source)
        why = f"It is a lambda ({place}). Functions are sent by name, and a lambda has none to look up."
    else:
        why = f"{_subject(case)} is defined inside {outer}(). It is sent by name, and that name exists only in there."
    return Advice(why + _in_trials(case), _hoist(case, outer), _locations(case))


def _hoist(case: Case, outer: str) -> str:
    source, name = case.source, definitions.name_of(case.source)
    holder = case.target.parent
    if anatomy.is_a(source, type):
        if made := vars(source).get("__pydantic_generic_metadata__", {}).get("origin"):
            return (
                f"Write {name} once at the top level of the module that defines {made.__name__}. "
                "Pydantic then keeps the class there, under that name."
            )
        if not definitions.is_users_object(source):
            package = definitions.package_of(source)
            return f"{package} makes this class on the fly. Create the object in the rank, and send only its settings."
        return f"Move {name} out of {outer}() to the top level of a module."
    if type(source) is not types.FunctionType:
        return "Apply the decorator to a top-level function, or build this in the rank."
    captured = anatomy.captured(source)
    if decorated := _decorated(source, captured):
        inner = next(variable for variable, value in captured.items() if callable(value))
        return f"{outer} replaced {decorated} with its inner function. Put @functools.wraps({inner}) above def {name}."
    if not definitions.is_users_object(source):
        package = str(source.__globals__.get("__name__")).partition(".")[0]
        verb = "registered this hook" if holder and "_hooks" in holder.step.attribute else "made it"
        return f"{package} {verb} in {outer or 'a function'}(). Leave that step, or what calls it, to the rank."
    extra = f", and bind {listing(list(captured))} with functools.partial" if captured else ""
    return f"Define it with def at the top level of a module{extra}."


def _decorated(function: types.FunctionType, captured: dict[str, Any]) -> str:
    """The name of a function that it closes over and has replaced in its module."""
    inner = (value for value in captured.values() if type(value) is types.FunctionType)
    return next((value.__name__ for value in inner if value.__globals__.get(value.__name__) is function), "")


def _cell(case: Case) -> Advice:
    found = _definitions(case)
    names = [causes.qualified_name(each).partition(".")[0] for each in found]
    where = "in a cell" if "IPython" in sys.modules else "in a __main__ that a new process does not run again"
    why = f"{_subject(case)} was defined {where}. It is sent by name, and a new process does not have it."
    if found[1:]:
        why += f" The same goes for {listing([titled(each) for each in found[1:]])}."
    why += " It will work from a module" + (", or as it is in a trial (%ddp_trial)." if case.by_value else ".")
    fix = f"Move {listing(names)} to a file, import from there, and build the object again."
    return Advice(why, fix, _locations(case))


def _main_guard(case: Case) -> Advice:
    name = causes.qualified_name(case.source).partition(".")[0]
    why = (
        f"{_subject(case)} exists only once the script runs as __main__. A spawned process imports the script "
        'without running its `if __name__ == "__main__":` block.'
    )
    return Advice(why + _in_trials(case), f"Move {name} above that block.", _locations(case))


def _redefined(case: Case) -> Advice:
    name = causes.qualified_name(case.source)
    why = (
        f"{_subject(case)} has been defined again since, as when a cell is rerun or a module reloaded. "
        f"It is sent by name, and {name} now means the new one."
    )
    module = case.source.__module__
    imports = [] if module in sources.MAIN_MODULES else [f"from {module} import {name.partition('.')[0]}"]
    if case.source is type(case.obj):
        lines = "\n".join([*imports, *(f"{each.target.path}.__class__ = {name}" for each in case.members[:4])])
        return Advice(
            why + _in_trials(case),
            "Build the object again, or move it to the new class:" + code(lines),
            _locations(case),
        )
    fix = case.change("Use the new definition", f"sys.modules[{module!r}].{name}" if imports else name)
    return Advice(why + _in_trials(case), fix, _locations(case))


def _misnamed(case: Case) -> Advice:
    source = case.source
    name = f"{getattr(source, '__module__', '')}.{causes.qualified_name(source)}"
    leads = "leads to another object" if causes.named(source) is not None else "does not exist"
    wraps = "__wrapped__" in anatomy.namespace(source) and not anatomy.is_a(source, type)
    if wraps:
        why = f"It is a wrapper, sent by the name that it took from the function inside it, and {name} {leads}."
        holder = case.target.parent
        if (
            holder
            and anatomy.lookup(type(holder.obj), case.target.step.attribute)
            and case.target.step.attribute in anatomy.namespace(holder.obj)
        ):
            fix = (
                "It was patched over a method. Remove the patch before sending, and apply it again in the rank:"
                + code(f"del {case.path}")
            )
        else:
            fix = case.change("Keep the plain function, and wrap it where it is called", "{}.__wrapped__")
    else:
        why = f"{_subject(case)} is sent by name, and {name} {leads}."
        fix = f"Define it at the top level of {getattr(source, '__module__', 'its module')}, under its own name."
    return Advice(why + _in_trials(case), fix, _locations(case))


def module_of(case: Case) -> str:
    return case.fault.detail or str(getattr(case.source, "__module__", ""))


def _not_importable(case: Case) -> Advice:
    source = case.source
    is_module = anatomy.is_a(source, types.ModuleType)
    module = module_of(case)
    subject = f"The module {module}" if is_module else _subject(case)
    file = anatomy.namespace(sys.modules.get(module)).get("__file__")
    places = () if is_module else _locations(case)
    if case.fault.error.startswith("AttributeError"):
        why = f"{subject} is sent by name, and the {module} that a new process would import does not define it."
        return Advice(
            why + _in_trials(case),
            f"Define it at the top level of {file or module}, or build the object in the rank.",
            places,
        )
    why = f"{subject} is sent by name, and a new process cannot import {module}"
    if not file:
        fix = f"Put the code of {module} in a file that can be imported, or build the object in the rank."
        return Advice(f"{why}: it was made in memory.{_in_trials(case)}", fix, places)
    folder = importability.folder_of(module, file)
    if os.path.basename(file).partition(".")[0] not in (module.rpartition(".")[2], "__init__"):
        fix = "Import it under its file's name, and build the object from that:"
        lines = f"sys.path.insert(0, {os.path.dirname(file)!r})\nimport {os.path.basename(file).partition('.')[0]}"
        return Advice(f"{why}: it was loaded from {file} under another name.", fix + code(lines), places)
    if case.transport.sends_code:
        fix = "Send the module's code along, or put its folder on the PYTHONPATH of the other side:"
        lines = f"cloudpickle.register_pickle_by_value(sys.modules[{module.partition('.')[0]!r}])"
        return Advice(f"{why}: {folder} is not on its path.", fix + code(lines), places)
    fix = "Keep its folder on sys.path, which a spawned process inherits:" + code(f"sys.path.append({folder!r})")
    return Advice(f"{why}: {folder} is not on sys.path now.", fix, places)


ADVISERS = {
    "local-definition": _local,
    "cell-definition": _cell,
    "main-guard": _main_guard,
    "redefined": _redefined,
    "misnamed": _misnamed,
    "not-importable": _not_importable,
}
