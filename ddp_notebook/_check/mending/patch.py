"""One proposed change, and the workspace in which a remedy writes it."""

import builtins
import os
import re
import sys
import types
from dataclasses import dataclass, field
from typing import Any

from ddp_notebook._check import assigning
from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame.graph import Graph, GraphNode
from ddp_notebook._check.mending import helpers, module
from ddp_notebook._check.mending.module import Module, ModuleEntry
from ddp_notebook._check.objects import anatomy
from ddp_notebook._check.transports.base import Transport


@dataclass
class Patch:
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

    def spelling(self, name: str) -> tuple[str, str]:
        """The statement that imports a module, and what it is called then."""
        top = name.partition(".")[0]
        if top not in self.names or getattr(self.names[top], "__name__", None) == top:
            return f"import {name}", name
        alias = f"{name.replace('.', '_')}_module"
        return f"import {name} as {alias}", alias

    def helper(self, name: str) -> tuple[str, str]:
        """What a helper is called, and its source. That of an earlier fix cell may be defined again."""
        source = helpers.SOURCES[name]
        taken = {key for key, value in self.names.items() if key.startswith(name) and not _is_helper(value, source)}
        chosen = module.free(name, taken)
        return chosen, re.sub(rf"\b{name}\b", chosen, source)

    def variable(self, wish: str) -> str:
        return module.free(wish, {*self.names, *vars(builtins)})


def _is_helper(value: Any, source: str) -> bool:
    return anatomy.is_a(value, (type, types.FunctionType)) and f'"""{value.__doc__}"""' in source


class PatchDraft:
    """A patch that is being written. Its methods give expressions, and note what those need."""

    def __init__(self, workspace: Workspace, graph: Graph, shared: Module) -> None:
        self.workspace, self.graph, self.module, self.patch = workspace, graph, shared, Patch()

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
        chosen, source = self.workspace.helper(name)
        self.patch.helpers[chosen] = source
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

    def send_as(self, place: GraphNode, comment: str, make: str, *arguments: str) -> None:
        self.say(comment, f"{self.helper('send_as')}({', '.join([own(place), make, *arguments])})")

    def when_sent(self, place: GraphNode, comment: str, change: str) -> None:
        """`change` is an expression in `state`."""
        self.say(comment, f"{self.helper('when_sent')}({own(place)}, lambda state: {change})")

    def in_copies(self, place: GraphNode, comment: str, value: str) -> None:
        """Give the copies of each owner `value` in place of this attribute. In it, {} is what they would have had."""
        edges = assigning.references(place)
        if not edges or any(step.attribute not in anatomy.namespace(holder.obj) for holder, step in edges):
            raise Cannot
        for holder, step in edges:
            self.when_sent(holder, comment, update(step.attribute, value))


def update(name: str, value: str) -> str:
    value = value.replace("{}", f"state[{name!r}]")
    return (
        f"state.update({name}={value})"
        if not anatomy.attribute(name).before
        else f"state.update({{{name!r}: {value}}})"
    )


def own(place: GraphNode) -> str:
    """The path of an object that can be given attributes, and is not the kernel's."""
    if place.anchor is not place or not anatomy.lookup(type(place.obj), "__dict__") or assigning.is_kernels(place):
        raise Cannot
    if anatomy.is_a(place.obj, (type, types.FunctionType, types.ModuleType)) or standard_stream(place.obj):
        raise Cannot
    return place.path


def standard_stream(obj: object) -> str:
    return next((f"sys.{name.strip('_')}" for name in _STREAMS if getattr(sys, name) is obj), "")


_STREAMS = ("stdout", "stderr", "stdin", "__stdout__", "__stderr__", "__stdin__")
