"""What `torch.load` refuses under `weights_only=True`."""

import enum
import os

from ddp_notebook._check.advice.case import Advice, Case, code, listing
from ddp_notebook._check.objects import anatomy, definitions


def _plain_form(obj: object) -> str:
    """An expression for the same information in types that load; {} is the object."""
    for module, name, form in (
        ("torch.nn", "Module", "{}.state_dict()"),
        ("numpy", "generic", "{}.item()"),
        ("numpy", "ndarray", "torch.from_numpy({})"),
        ("datetime", "date", "{}.isoformat()"),
        ("omegaconf", "Container", "omegaconf.OmegaConf.to_container({}, resolve=True)"),
    ):
        if anatomy.is_from(obj, module, name):
            return form
    for kinds, form in (
        (enum.Enum, "{}.name"),
        (os.PathLike, "str({})"),
        (dict, "dict({})"),
        ((tuple, list, set, frozenset, range), "list({})"),
    ):
        if anatomy.is_a(obj, kinds):
            return form
    if definitions.is_definition(obj):
        return "{}.__name__"
    if anatomy.lookup(type(obj), "state_dict"):
        return "{}.state_dict()"
    if anatomy.lookup(type(obj), "__iter__") and anatomy.lookup(type(obj), "__len__"):
        return "list({})"
    return "vars({})" if anatomy.namespace(obj) else "str({})"


def _refused_global(case: Case) -> Advice:
    everyone = [inner for culprit in case.members[:1000] for inner in (culprit, *culprit.inside)]
    names = list(dict.fromkeys(culprit.fault.detail for culprit in everyone))
    why = "torch.save will write it, and torch.load will then refuse the whole file: "
    fix = case.change("Save plain data instead", _plain_form(case.obj))
    if "" in names:
        return Advice(why + "weights_only=True does not rebuild this, even with add_safe_globals.", fix)
    why += f"weights_only=True does not allow {listing(names, 3)}."
    spelled = [name.removeprefix("__main__.").removeprefix("builtins.") for name in names]
    fillable = not anatomy.is_a(case.obj, (dict, list)) or not case.obj
    if (
        len(names) <= 8
        and fillable
        and not anatomy.is_from(case.obj, "numpy", "ndarray")
        and not anatomy.is_from(case.obj, "numpy", "generic")
    ):
        fix += "\nOr, if you trust the file, allow it wherever it is loaded:"
        modules = dict.fromkeys(f"import {name.rpartition('.')[0]}\n" for name in spelled if "." in name)
        fix += code(f"{''.join(modules)}torch.serialization.add_safe_globals([{', '.join(spelled)}])")
    source = case.source
    return Advice(
        why,
        fix,
        (definitions.locate(source),) if definitions.is_definition(source) and definitions.is_users(source) else (),
    )


def _retyped_view(case: Case) -> Advice:
    why = "It views another tensor's memory as a different dtype, which torch.save does not write."
    return Advice(why, case.change("Save a copy", "{}.clone()"))


def _long_integer(case: Case) -> Advice:
    why = f"It holds an integer of {case.fault.detail} bits. torch.save will write that, and torch.load will refuse it."
    return Advice(why, "Save the integer as text, with hex(number), and read it back with int(text, 16).")


ADVISERS = {"refused-global": _refused_global, "long-integer": _long_integer, "retyped-view": _retyped_view}
