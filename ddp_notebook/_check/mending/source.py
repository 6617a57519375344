"""Finds the statement that made a live function or class."""

import ast
import contextlib
import functools
import inspect
import linecache
import symtable
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._code import sources, syntax

Function = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Written(NamedTuple):
    node: Any
    file: str  # its text

    @property
    def text(self) -> str:
        """As it was typed, with decorators and comments, where that can stand at the top level."""
        lines = self.file.split("\n")[syntax.first_line(self.node) - 1 : self.node.end_lineno]
        typed = textwrap.dedent("\n".join(lines))
        try:
            is_same = ast.dump(ast.parse(typed).body[0]) == ast.dump(self.node) and len(ast.parse(typed).body) == 1
        except SyntaxError:
            is_same = False
        return typed if is_same else ast.unparse(self.node)


def is_of(node: Function | ast.Lambda, function: types.FunctionType) -> bool:
    code = function.__code__
    return syntax.first_line(node) == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name


def _nodes(file: str) -> Iterator[ast.AST]:
    """From a new tree, which the caller may edit."""
    try:
        yield from ast.walk(ast.parse(file))
    except (SyntaxError, ValueError):
        return


def of_function(function: types.FunctionType) -> Written:
    code = function.__code__
    file = "".join(linecache.getlines(code.co_filename, function.__globals__))
    nodes = [node for node in _nodes(file) if isinstance(node, _SCOPES) and is_of(node, function)]
    # One line may hold several lambdas, and a file may have changed since it ran.
    compiled = [
        each for each in _codes(file) if (each.co_name, each.co_firstlineno) == (code.co_name, code.co_firstlineno)
    ]
    if any(_outline(each) == _outline(code) for each in compiled):
        if len(nodes) > 1:
            nodes = [node for node in nodes if _outline(_alone(node, code)) == _outline(code)]
            nodes.sort(key=lambda node: _alone(node, code).co_code != code.co_code)
            if len({ast.dump(node) for node in nodes}) > 1 and _alone(nodes[0], code).co_code != code.co_code:
                nodes = []
        if nodes:
            return Written(nodes[0], file)
    raise Cannot(f"The source of {code.co_name} is gone, or has changed since it ran.")


@functools.lru_cache(maxsize=16)
def _codes(file: str) -> list[types.CodeType]:
    try:
        found = [compile(file, "<source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    except (SyntaxError, ValueError):
        return []
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return found


def _alone(node: ast.AST, like: types.CodeType) -> types.CodeType:
    return _codes(f"def outer({', '.join(like.co_freevars)}):\n    return {ast.unparse(_without_defaults(node))}")[2]


def _without_defaults(node: Any) -> ast.AST:
    copy: Any = ast.parse(ast.unparse(node), mode="eval").body
    copy.args.defaults, copy.args.kw_defaults = [], [None] * len(copy.args.kwonlyargs)
    return ast.fix_missing_locations(copy)  # type: ignore[no-any-return]


def _outline(code: types.CodeType) -> tuple[object, ...]:
    constants = [
        _outline(each)
        if isinstance(each, types.CodeType)
        else sorted(map(repr, each))
        if type(each) is frozenset
        else each
        for each in code.co_consts
        if not (isinstance(each, str) and "<locals>" in each)  # Python 3.10 keeps inner functions' names here
    ]
    return code.co_names, code.co_varnames, code.co_freevars, repr(constants)


def own_methods(kind: type) -> list[types.FunctionType]:
    """Those that were written in its body."""
    unwrapped = (
        getattr(value, "__func__", value) if type(value) in (staticmethod, classmethod) else value
        for value in vars(kind).values()
    )
    found = [*definitions.methods(kind), *(value for value in unwrapped if type(value) is types.FunctionType)]
    name = definitions.name_of(kind)
    return [
        method
        for method in dict.fromkeys(found)
        if method.__qualname__.split(".")[-2:] == [name, method.__code__.co_name]
        and method.__code__.co_name != "__annotate__"  # Python 3.14 writes that one
        and linecache.getlines(method.__code__.co_filename)
    ]


def of_class(kind: type, *, is_current: bool) -> Written:
    """A `class` statement, or an assignment such as `Point = namedtuple("Point", "x y")`."""
    name = definitions.name_of(kind)
    if methods := own_methods(kind):
        file, *_ = [of_function(method).file for method in methods]  # each of them must be as it was
        line = methods[0].__code__.co_firstlineno
        around = [n for n in _nodes(file) if _makes(n, name) and n.lineno <= line <= n.end_lineno]  # type: ignore[attr-defined]
        if around:
            return Written(around[-1], file)
    elif is_current:
        for file in _files(kind.__module__):
            if found := [node for node in _nodes(file) if _makes(node, name) and _fits(node, kind)]:
                return Written(max(found, key=syntax.first_line), file)
    raise Cannot(f"No source was found for the class {name}.")


def _files(module: str) -> Iterator[str]:
    """The newest first."""
    if path := anatomy.namespace(sys.modules.get(module)).get("__file__"):
        yield "".join(linecache.getlines(path))
    if module in sources.MAIN_MODULES and (shell := sources.shell()):
        yield from reversed(shell.history_manager.input_hist_parsed)


def is_typed(name: str, value: Any) -> bool:
    """Whether the notebook assigns this very value to the name, as a literal."""
    for node in (node for file in _files("__main__") if name in file for node in _nodes(file)):
        match node:
            case ast.Assign(targets=[ast.Name(id=target)]) | ast.AnnAssign(target=ast.Name(id=target)) if (
                target == name
            ):
                with contextlib.suppress(ValueError, TypeError):
                    literal = ast.literal_eval(node.value or "...")
                    if type(literal) is type(value) and repr(literal) == repr(value):
                        return True
    return False


def _makes(node: ast.AST, name: str) -> bool:
    match node:
        case ast.ClassDef():
            return node.name == name
        case ast.Assign(targets=[ast.Name(id=target)], value=ast.Call(args=[ast.Constant(value=given), *_])):
            return name == target == given
    return False


def _fits(node: ast.AST, kind: type) -> bool:
    """A later definition of the same name may never have run."""
    if not isinstance(node, ast.ClassDef):
        return True
    annotated = {
        each.target.id for each in node.body if isinstance(each, ast.AnnAssign) and isinstance(each.target, ast.Name)
    }
    defined = {each.name for each in node.body if isinstance(each, Function)}
    return annotated <= set(getattr(kind, "__annotations__", ())) and defined <= set(vars(kind))


def globals_in(text: str) -> list[str]:
    """The names that a statement takes from its module."""
    tables = [symtable.symtable(text, "<source>", "exec")]
    found: dict[str, None] = {}
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if symbol.is_global() and (
                symbol.is_referenced() or (symbol.is_declared_global() and table is not tables[0])
            ):
                found[symbol.get_name()] = None
    return list(found)


def used_at_once(node: ast.AST) -> Iterator[str]:
    """The names that a statement reads as it runs, and not only when its functions are called."""
    if isinstance(node, ast.Name):
        yield node.id
    later = (node.body if isinstance(node.body, list) else [node.body]) if isinstance(node, _SCOPES) else []
    for child in ast.iter_child_nodes(node):
        if not any(child is each for each in later):
            yield from used_at_once(child)


def behind(wrapper: Any, name: str) -> types.FunctionType | None:
    """The function whose `def name` gave `wrapper`, through any decorators."""
    found = [wrapper]
    for each in found:
        if type(each) is types.FunctionType:
            is_at_the_top = not each.__code__.co_flags & inspect.CO_NESTED
            if is_at_the_top and each.__code__.co_name == name and each.__globals__.get(name) is wrapper:
                return each
            inner = [value for value in anatomy.captured(each).values() if type(value) is types.FunctionType]
        else:
            inner = []
        wrapped = anatomy.namespace(each).get("__wrapped__")
        found += [
            value for value in (wrapped, *inner) if value is not None and not any(value is seen for seen in found)
        ]
    return None
