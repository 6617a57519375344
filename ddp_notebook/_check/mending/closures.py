"""Turns a lambda or an inner function into one at the top level of the module, with its variables bound to it."""

import ast
import gc
import keyword
import textwrap
import types
from typing import Any, NamedTuple

from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame.graph import GraphNode
from ddp_notebook._check.mending import moving, source, values
from ddp_notebook._check.mending.patch import PatchDraft
from ddp_notebook._check.objects import anatomy, definitions


class Twin(NamedTuple):
    name: str  # in the module
    bound: list[str]  # the variables that it takes as its first arguments
    defaults: list[str]  # its parameters whose defaults it has to be given


def hoist(draft: PatchDraft, place: GraphNode, *, binds_globals: bool) -> Twin:
    function = place.obj
    node = _plain_def(source.of_function(function).node)
    bound = anatomy.captured(function)
    if "__class__" in bound or any(value is function for value in bound.values()):
        raise Cannot
    bound |= _variables(draft, function, ast.unparse(node)) if binds_globals else {}
    defaults = _defaults(node, function)
    written = {name for each in ast.walk(node) if isinstance(each, ast.Nonlocal) for name in each.names} & set(bound)
    _refuse_shared(function)
    needs = moving.Needs(draft)
    moving.keep_defaults(node, function, needs)
    key = id(function.__code__), ast.unparse(node.args), tuple(bound)
    if not (name := draft.module.moved.get(key)):
        wish = _name(place).title().replace("_", "") if written else _name(place)
        name = node.name = draft.module.reserve(key, wish, {*function.__globals__, *draft.workspace.names, *bound})
        if written:
            text = _as_class(node, list(bound))
        else:
            (node.args.posonlyargs or node.args.args)[:0] = map(ast.arg, bound)
            text = ast.unparse(node)
        draft.module.bind(name, needs.entry(text, {}, function.__globals__))
    return Twin(name, list(bound), defaults)


def _plain_def(node: Any) -> ast.FunctionDef:
    """Decorators have done their work, and annotations may name what only the outer function had."""
    plain: Any = ast.parse("def function(): pass").body[0] if isinstance(node, ast.Lambda) else node
    if isinstance(node, ast.Lambda):
        plain.args, plain.body = node.args, [ast.Return(node.body)]
    plain.decorator_list, plain.returns = [], None
    for argument in ast.walk(plain.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return plain  # type: ignore[no-any-return]


def _defaults(node: ast.FunctionDef, function: types.FunctionType) -> list[str]:
    """`lambda x, layer=layer:` binds a value too. One that has no source is passed by keyword."""
    stored, passed = function.__defaults__ or (), []
    for position, (argument, value) in enumerate(zip(node.args.args[::-1], stored[::-1], strict=False), 1):
        if not values.is_plain(value):
            node.args.defaults[-position] = ast.Constant(None)
            passed.append(argument.arg)
    return passed


def _variables(draft: PatchDraft, function: types.FunctionType, text: str) -> dict[str, Any]:
    """The notebook's variables travel with the function, by whichever transport."""
    home = function.__globals__
    if home is not draft.workspace.names:
        return {}
    if any(isinstance(each, ast.Global) for each in ast.walk(ast.parse(text))):
        raise Cannot("It assigns to a global variable.")
    used = {
        name: home[name]
        for name in source.globals_in(
            f"def _({', '.join(function.__code__.co_freevars)}):\n" + textwrap.indent(text, "    ")
        )
        if name in home
    }
    is_code = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType)
    return {
        name: value for name, value in used.items() if not (anatomy.is_a(value, is_code) or moving.is_top_level(value))
    }


def _refuse_shared(function: types.FunctionType) -> None:
    """A variable that two functions share, and one of them assigns, would part in two."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if not cells or not definitions.is_users(function):
        return
    file = source.of_function(function).file
    for node in ast.walk(ast.parse(file)):
        for name in node.names if isinstance(node, ast.Nonlocal) else ():
            if name in cells and sum(type(each) is tuple for each in gc.get_referrers(cells[name])) > 1:
                raise Cannot(f"It shares the variable {name} with another function. Make the two methods of one class.")


def _as_class(node: ast.FunctionDef, names: list[str]) -> str:
    """What the function assigns has to outlive the call."""
    inner = [
        each
        for each in ast.walk(node)
        if each is not node and isinstance(each, (ast.FunctionDef, ast.Lambda, ast.ClassDef))
    ]
    if inner or "self" in {*names, *(each.arg for each in ast.walk(node) if isinstance(each, ast.arg))}:
        raise Cannot("It keeps state in a captured variable. Make it a class with __call__.")

    class ToAttributes(ast.NodeTransformer):
        def visit_Nonlocal(self, _: ast.Nonlocal) -> None:
            return None

        def visit_Name(self, name: ast.Name) -> ast.AST:
            return ast.Attribute(ast.Name("self", ast.Load()), name.id, name.ctx) if name.id in names else name

    heading = f"class {node.name}:\n    def __init__(self, {', '.join(names)}):\n"
    node.name, node.body = "__call__", [new for each in node.body if (new := ToAttributes().visit(each))]
    (node.args.posonlyargs or node.args.args).insert(0, ast.arg("self"))
    call: Any = ast.parse("class _: pass").body[0]
    call.body = [node]
    method = ast.unparse(call).partition("\n")[2].strip("\n")
    return heading + "".join(f"        self.{name} = {name}\n" for name in names) + "\n" + method


def _name(place: GraphNode) -> str:
    name = definitions.name_of(place.obj)
    if name != "<lambda>":
        return name
    for link in place.lineage():
        word = (link.step.attribute or link.step.after.strip("[]'\"")).strip("_")
        if word.isidentifier() and word not in ("func", "args", "lambd") and not keyword.iskeyword(word):
            return word if link is place else word.removesuffix("s").removesuffix("_lambda") + "_function"
    return "function"
