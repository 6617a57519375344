"""What the advice is about, and the pieces of code and wording that several kinds share."""

import functools
import textwrap
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.blame.graph import Place
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.transports.base import Transport
from ddp_notebook._findings import Location

_FIXED = (tuple, functools.partial, types.BuiltinMethodType, types.MethodType)  # their parts cannot be assigned


class Advice(NamedTuple):
    why: str
    fix: str
    locations: tuple[Location | None, ...] = ()


@dataclass
class Case:
    members: list[Culprit]
    paths: list[str]
    transport: type[Transport]
    by_value: bool  # cloudpickle can send it

    def __post_init__(self) -> None:
        self.first = self.members[0]
        self.target, self.fault = self.first.target, self.first.fault
        self.obj: Any = self.target.obj
        self.source: Any = self.first.source.obj

    @functools.cached_property
    def path(self) -> str:
        return self.target.path

    @property
    def owner(self) -> Place | None:
        """The user's own object that has the culprit as an attribute."""
        parent = self.target.parent
        if parent is None or not self.target.step.attribute or definitions.is_definition(parent.obj):
            return None
        return parent if definitions.is_users(type(parent.obj)) else None

    def assign(self, value: str) -> str:
        """Statements that put `value` wherever the culprit is. In `value`, {} stands for the culprit."""
        parent = self.target.parent
        if parent and parent.path == self.paths[0] and type(parent.obj) is list:
            kind = definitions.name_of(self.obj)
            item = f"{value.format('x')} if type(x).__name__ == {kind!r} else x"
            return f"{parent.path}[:] = [{item} for x in {parent.path}]"
        places = {culprit.target.path: culprit.target for culprit in self.members[:4]}
        lines = [_assignment(places.get(path), path, value.format(path)) for path in self.paths[:4]]
        return "\n".join([*lines, *(["# and likewise for the others"] if self.paths[4:] else [])])


def _assignment(place: Place | None, path: str, value: str) -> str:
    if place is None or place.parent is None:
        return f"{path} = {value}" if not path.endswith(")") else f"# in place of {path}, use {value}"
    holder, step, within = place.parent.obj, place.step, place.parent.path
    if step.before == "getattr(":
        return f"setattr({within}, {step.attribute!r}, {value})"
    if step.before == "list(" and anatomy.is_a(holder, dict):
        key = f"list({within})[{step.after.rpartition('[')[2]}"
        if "values" in step.after:
            return f"{within}[{key}] = {value}"
        return f"del {within}[{key}]" if value == "None" else f"{within}[{value}] = {within}.pop({key})"
    if step.before == "list(" and anatomy.is_a(holder, set):
        return f"{within}.remove({path})" + (f"\n{within}.add({value})" if value != "None" else "")
    if step.before == "list(" or anatomy.is_a(holder, _FIXED):
        return f"# build {within} again, with {value} in place of {path}"
    if anatomy.lookup(type(holder), "__dataclass_params__") and holder.__dataclass_params__.frozen:
        return f"object.__setattr__({within}, {step.attribute!r}, {value})"
    if type(found := anatomy.lookup(type(holder), step.attribute)) is property and found.fset is None and place.inbound:
        parent, stored = place.inbound[0]
        return f"{stored.apply(parent.path)} = {value}"
    return f"{path} = {value}"


def code(text: str) -> str:
    return "\n" + textwrap.indent(textwrap.dedent(text).strip("\n"), "    ")


def titled(definition: Any, *, superseded: bool = False) -> str:
    """A function's or class's name, with where it was defined if that is the user's code."""
    name = definitions.name_of(definition)
    place = definitions.locate(definition, superseded=superseded) if definitions.is_users_object(definition) else None
    return f"{name} ({place})" if place else name


def listing(words: list[str], most: int = 5) -> str:
    distinct = list(dict.fromkeys(words))
    if len(distinct) > most:
        distinct[most:] = [f"{len(distinct) - most:,} more"]
    return " and ".join([", ".join(distinct[:-1]), distinct[-1]] if distinct[1:] else distinct)


def getstate_dropping(names: list[str], kind: type) -> str:
    dropped = ", ".join(f"{name!r}: None" for name in dict.fromkeys(names))
    if anatomy.lookup(kind, "__slots__") and not anatomy.lookup(kind, "__dict__"):
        return code(
            f"def __getstate__(self):\n    return None, {{n: getattr(self, n) for n in self.__slots__}} | {{{dropped}}}"
        )
    inherits = any("__getstate__" in vars(base) for base in kind.__mro__[1:-1])
    return code(
        f"def __getstate__(self):\n    return {{**{'super().__getstate__()' if inherits else 'vars(self)'}, {dropped}}}"
    )
