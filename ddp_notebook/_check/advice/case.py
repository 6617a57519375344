"""What the advice is about, and the pieces of code and wording that several kinds share."""

import functools
import re
import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

from ddp_notebook._check import assigning
from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.blame.graph import GraphNode
from ddp_notebook._check.objects import definitions
from ddp_notebook._check.transports.base import Transport
from ddp_notebook._findings import Location

_MOST = 8
_MODULES = re.compile(r"(?<![\w.'\"])(cloudpickle|functools|multiprocessing|omegaconf|os|sys|threading|torch)\.\w")
IN_THE_RANK = "Create it inside the rank, and send the object without it."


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
    def owner(self) -> GraphNode | None:
        """The user's own object that has the culprit as an attribute."""
        parent = self.target.parent
        if parent is None or not self.target.step.attribute or definitions.is_definition(parent.obj):
            return None
        return parent if definitions.is_users(type(parent.obj)) else None

    def change(self, advice: str, value: str) -> str:
        """`advice`, with statements that put `value` wherever the culprit is. In `value`, {} stands for the culprit."""
        parent = self.target.parent
        if parent and parent.path == self.paths[0] and type(parent.obj) is list:
            item = f"{value.format('x')} if type(x).__name__ == {definitions.name_of(self.obj)!r} else x"
            return f"{advice}:" + code(f"{parent.path}[:] = [{item} for x in {parent.path}]")
        places = list(dict.fromkeys(culprit.target for culprit in self.members))
        try:
            lines = [line for place in places[:_MOST] for line in assigning.put(place, value.format(place.path), str)]
        except assigning.Cannot:
            return f"{advice}, with {value.format(self.path)} in its place."
        return f"{advice}:" + code("\n".join([*lines, *(["# and likewise for the others"] if places[_MOST:] else [])]))

    def add_method(self, advice: str, name: str, value: str) -> str:
        """`advice`, with a statement that gives the source's class a method. `value` is an expression in `self`."""
        place = self.first.source
        if place.anchor is not place:
            return f"{advice}, by a {name} that returns {value}."
        return f"{advice}:" + code(f"type({place.path}).{name} = lambda self: ({value})")


def code(text: str) -> str:
    """A block that runs as it stands. A change to the user's source is told in words instead."""
    text = textwrap.dedent(text).strip("\n")
    imports = [f"import {module}" for module in dict.fromkeys(_MODULES.findall(text))]
    imports = [line for line in imports if line not in text.split("\n")]
    return "\n" + textwrap.indent("\n".join([*imports, text]), "    ")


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
