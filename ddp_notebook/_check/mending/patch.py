"""One proposed change, and the workspace in which a remedy writes it."""

import builtins
import os
import re
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from ddp_notebook._check import assigning
from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame.graph import Graph, GraphNode
from ddp_notebook._check.mending import helpers, module
from ddp_notebook._check.mending.module import Module, ModuleEntry
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.transports.base import Transport


@dataclass
class CellPatch:
    comment: str = ""
    lines: list[str] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)
    helpers: dict[str, str] = field(default_factory=dict)  # their source, by name
    needs: list[str] = field(default_factory=list)  # entries of the module
    published: dict[str, str] = field(default_factory=dict)  # entries, each with the expression for the live one
    caveat: str = ""  # what the copy lacks
    is_first_step: bool = False  # what it puts in place may have to be mended in turn


@dataclass(frozen=True)
class Workspace:
    """The user's variables, which a cell must not rebind, and the ways in which the object is to be sent."""

    names: dict[str, Any]
    transports: tuple[type[Transport], ...]
    folder: str
    holds_secret: Callable[[str], bool]  # of source text
    has_forks: bool  # running processes that share what this one made before them

    def spelling(self, name: str) -> tuple[str, str]:
        """The statement that imports a module, and what it is called then."""
        top = name.partition(".")[0]
        if top not in self.names or getattr(self.names[top], "__name__", None) == top:
            return f"import {name}", name
        alias = f"{name.replace('.', '_')}_module"
        return f"import {name} as {alias}", alias

    def helper(self, name: str) -> tuple[str, dict[str, str]]:
        """What a helper is called, and by name its source and that of the helpers that it calls."""
        source = helpers.SOURCES[name]
        needed: dict[str, str] = {}
        # That of an earlier fix cell may be defined again.
        taken = {key for key, value in self.names.items() if key.startswith(name) and not _is_helper(value, source)}
        chosen = module.free(name, taken)
        for other in helpers.SOURCES:
            if other != name and re.search(rf"\b{other}\(", source):
                called, sources = self.helper(other)
                source, needed = re.sub(rf"\b{other}\(", f"{called}(", source), needed | sources
        renamed = re.sub(rf"\b{name}(?=[(:])", chosen, source)
        return chosen, needed | {chosen: renamed}

    def variable(self, wish: str) -> str:
        return module.free(wish, {*self.names, *vars(builtins)})


def _is_helper(value: Any, source: str) -> bool:
    return anatomy.is_a(value, (type, types.FunctionType)) and f'"""{value.__doc__}"""' in source


class PatchDraft:
    """A patch that is being written. Its methods give expressions, and note what those need."""

    def __init__(self, workspace: Workspace, graph: Graph, shared: Module) -> None:
        self.workspace, self.graph, self.module, self.patch = workspace, graph, shared, CellPatch()

    def say(self, comment: str, *lines: str) -> None:
        self.patch.comment = self.patch.comment or comment
        self.patch.lines += lines

    def put(self, place: GraphNode, value: str, comment: str) -> None:
        self.say(comment, *assigning.put(place, value, self.use))

    def use(self, name: str) -> str:
        statement, spelled = self.workspace.spelling(name)
        self.patch.imports.add(statement)
        return spelled

    def helper(self, name: str) -> str:
        chosen, sources = self.workspace.helper(name)
        self.patch.helpers |= sources
        return chosen

    def helper_there(self, name: str) -> str:
        """One that the receiving side calls."""
        if all(each.sends_code or each.name == "deepcopy" for each in self.workspace.transports):
            return self.helper(name)
        return self.from_module(self.module.bind(name, ModuleEntry("definition", helpers.SOURCES[name])))

    def from_module(self, name: str) -> str:
        if not os.access(self.workspace.folder, os.W_OK):
            raise Cannot(f"That takes a module, and {self.workspace.folder} cannot be written to.")
        self.patch.needs.append(name)
        return f"{self.module.name}.{name}"

    def send_as(self, place: GraphNode, comment: str, recipe: str) -> None:
        """`recipe` is a reduce value, as an expression in `it`."""
        call = f"{self.helper('send_as')}({path_of(place)}, lambda it: {recipe}"
        has_own_table = type(place.obj) in cloudpickle.Pickler.dispatch_table.maps[0]
        self.say(comment, f"{call})")
        if has_own_table and any(each.sends_code for each in self.workspace.transports):
            self.say(comment, f"{call}, {self.use('cloudpickle')}.Pickler.dispatch_table)")

    def when_sent(self, owner: GraphNode, name: str, comment: str, value: str = "") -> None:
        """`value` is an expression in `it`, what the copy would have had. Without one, it goes without."""
        change = f", lambda it: {value}" if value else ""
        self.say(comment, f"{self.helper('when_sent')}({path_of(owner)}, {name!r}{change})")

    def in_copies(self, place: GraphNode, comment: str, value: str) -> None:
        """Give the copies of each owner `value` in place of this attribute."""
        edges = assigning.references(place)
        if not edges or any(step.attribute not in anatomy.namespace(holder.obj) for holder, step in edges):
            raise Cannot
        for holder, step in edges:
            self.when_sent(holder, step.attribute, comment, value)


def path_of(place: GraphNode) -> str:
    """An expression for an object that can be given a recipe."""
    if place.anchor is not place or definitions.is_definition(place.obj):
        raise Cannot
    return place.path
