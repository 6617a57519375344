"""Which variables decide whether a line of the user's runs."""

import ast
import inspect
from collections.abc import Iterator, Mapping

from ddp_notebook._code import syntax

Path = tuple[str, ...]  # a variable, and then its attributes or keys
_LEAVING = (ast.Continue, ast.Break, ast.Return)


def deciding(filename: str, line: int) -> Iterator[tuple[int, set[Path]]]:
    """For each test on which the line depends: its line, and what it reads, itself or through assignments."""
    around = syntax.around(filename, line)
    tests = [node for node in around if isinstance(node, ast.If)]
    for holder in around:
        earlier = (node for node in ast.iter_child_nodes(holder) if isinstance(node, ast.If) and node.lineno < line)
        tests += [node for node in earlier if isinstance(node.body[-1], _LEAVING) and node not in tests]
    scope = around[0] if around and isinstance(around[0], ast.FunctionDef) else syntax.parse(filename)
    bindings = [
        (set(_paths(node, ast.Store)), set(_paths(node, ast.Load)))
        for node in ast.walk(scope)
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and node.lineno <= line
    ]
    for test in tests:
        read = set(_paths(test.test, ast.Load))
        while more := set().union(*(loads for stores, loads in bindings if stores & read)) - read:
            read |= more
        yield test.lineno, read


def read(path: Path, variables: Mapping[str, object]) -> object:
    """None if it is not there. None of the user's code runs."""
    value = variables.get(path[0])
    for step in path[1:]:
        value = value.get(step) if type(value) is dict else inspect.getattr_static(value, step, None)
    return value


def _paths(tree: ast.AST, use: type[ast.expr_context]) -> Iterator[Path]:
    nodes = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), use))
    return filter(None, map(_path, nodes))


def _path(node: ast.AST) -> Path:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, step) | ast.Subscript(owner, ast.Constant(str(step))) if start := _path(owner):
            return (*start, step)
    return ()
