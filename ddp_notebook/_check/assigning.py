"""Statements that put another value where an object is."""

import functools
import types
from collections.abc import Callable, Iterator

from ddp_notebook._check.blame.graph import GraphNode
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.objects.anatomy import PathStep

_KERNEL = frozenset({"IPython", "ipykernel", "jupyter_client", "zmq", "comm"})
_MOST_REFERENCES = 500


class Cannot(Exception):
    """This change does not apply. A message, if there is one, tells the user why."""


def is_kernel_type(kind: type) -> bool:
    return definitions.package_of(kind) in _KERNEL


def _is_kernels(place: GraphNode) -> bool:
    """Whether the kernel needs it as it is."""
    return any(is_kernel_type(type(link.obj)) for link in place.lineage())


def references(place: GraphNode) -> list[tuple[GraphNode, PathStep]]:
    """Each holder that an expression leads to, with its step. A shortcut such as `trainer.logger` holds nothing."""
    edges = place.inbound or ([(place.parent, place.step)] if place.parent else [])
    return [(holder, step) for holder, step in edges if not step.hidden and holder.anchor is holder]


def put(place: GraphNode, value: str, use: Callable[[str], str]) -> list[str]:
    """`value` is evaluated once. `use` imports a module, and gives its name."""
    if place.anchor is not place:
        raise Cannot
    if place.parent is None:
        if place.path.endswith((")", "}")):
            raise Cannot("Give it a name of its own first, and check that.")
        return [f"{place.path} = {value}"]
    edges = [edge for edge in references(place) if place not in edge[0].lineage()]
    if not edges or len(edges) > _MOST_REFERENCES or any(_is_kernels(holder) for holder, _ in edges):
        raise Cannot
    edges.sort(key=lambda edge: _is_unordered(*edge))
    lines = list(_put(*edges[0], value, use))
    if edges[1:] and _is_unordered(*edges[0]):
        raise Cannot
    first = edges[0][1].apply(edges[0][0].path)
    return lines + [line for holder, step in edges[1:] for line in _put(holder, step, first, use)]


def _is_unordered(holder: GraphNode, step: PathStep) -> bool:
    return not step.attribute and anatomy.is_a(holder.obj, (set, frozenset))


def _put(holder: GraphNode, step: PathStep, value: str, use: Callable[[str], str]) -> Iterator[str]:
    obj, within, name = holder.obj, holder.path, step.attribute
    path = step.apply(within)
    if type(obj) is functools.partial and name in ("func", "args"):
        function, arguments = (value, f"{within}.args") if name == "func" else (f"{within}.func", value)
        yield from put(holder, f"{use('functools')}.partial({function}, *{arguments}, **{within}.keywords)", use)
    elif anatomy.is_a(obj, tuple) and name in (anatomy.lookup(type(obj), "_fields") or ()):
        yield from put(holder, f"{within}._replace({name}={value})", use)
    elif type(obj) is tuple:
        position = int(step.after.strip("[]"))
        before = [f"*{within}[:{position}]"] if position else []
        after = [f"*{within}[{position + 1}:]"] if position + 1 < len(obj) else []
        yield from put(holder, f"({', '.join([*before, value, *after])}{'' if before or after else ','})", use)
    elif anatomy.is_a(obj, (types.MethodType, types.BuiltinMethodType, frozenset)):
        raise Cannot
    elif _is_unordered(holder, step):
        yield f"{within}.symmetric_difference_update([{path}, {value}])"
    elif step.before == "list(":
        if not (anatomy.is_a(obj, dict) and step.after.startswith(".values()")):
            raise Cannot  # a new key would change the order, and be a stranger to whoever holds the old one
        yield f"{within}[list({within})[{step.after.rpartition('[')[2]}] = {value}"
    elif step.after == anatomy.attribute(name).after and _guards(obj, name):
        yield f"object.__setattr__({within}, {name!r}, {value})"
    elif step.before == "getattr(":
        yield f"setattr({within}, {name!r}, {value})"
    elif path.endswith(")") or (not name and anatomy.is_a(obj, (tuple, types.MappingProxyType))):
        raise Cannot
    else:
        yield f"{path} = {value}"


def _guards(obj: object, name: str) -> bool:
    """Whether a plain assignment is refused."""
    parameters = anatomy.lookup(type(obj), "__dataclass_params__")
    is_fixed = anatomy.is_from(obj, "torch.utils.data", "DataLoader") and name in (
        "dataset",
        "sampler",
        "batch_sampler",
    )
    return is_fixed or bool(parameters and parameters.frozen)
