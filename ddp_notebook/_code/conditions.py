"""Which variables a line of the user's reads, and which decide whether it runs."""

import ast
import functools
import inspect
from collections.abc import Iterator, Mapping

from ddp_notebook._code import syntax

Path = tuple[str, ...]  # a variable, and then its attributes or keys
_LEAVING = (ast.Continue, ast.Break, ast.Return)


def deciding(filename: str, line: int, *, directly: bool = False) -> Iterator[tuple[int, set[Path]]]:
    """For each test on which the line depends: its line, and what it reads, itself or through assignments."""
    around = syntax.around(filename, line)
    tests = [node for node in around if isinstance(node, ast.If)]
    for holder in around:
        earlier = (node for node in ast.iter_child_nodes(holder) if isinstance(node, ast.If) and node.lineno < line)
        tests += [node for node in earlier if isinstance(node.body[-1], _LEAVING) and node not in tests]
    for test in tests:
        read = set(_paths(test.test, ast.Load))
        yield test.lineno, read if directly else _with_sources(filename, line, read)


@functools.lru_cache(maxsize=256)
def taken_from(filename: str, source: int, line: int) -> set[Path]:
    """What the line reads, itself or through assignments, of that which an earlier statement has set or added to."""
    statements = [node for node in syntax.around(filename, source) if isinstance(node, ast.stmt)]
    if not statements or line <= (statements[-1].end_lineno or 0):
        return set()
    methods = (node.func for node in ast.walk(statements[-1]) if isinstance(node, ast.Call))
    made = set(_paths(statements[-1], ast.Store))
    made.update(_path(method.value) for method in methods if isinstance(method, ast.Attribute))
    made.discard(("self",))

    def is_made(paths: set[Path]) -> bool:
        return any(path[:end] in made for path in paths for end in range(1, len(path) + 1))

    read = _with_sources(filename, line, read_by(filename, line))
    return {path for path in read if is_made(_with_sources(filename, line, {path}, after=source))}


def _with_sources(filename: str, line: int, read: set[Path], after: int = 0) -> set[Path]:
    """And what was assigned to those variables, up to the line."""
    around = syntax.around(filename, line)
    scope = around[0] if around and isinstance(around[0], ast.FunctionDef) else syntax.parse(filename)
    bindings = [
        (set(_paths(node, ast.Store)), set(_paths(node, ast.Load)))
        for node in ast.walk(scope)
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and after < node.lineno <= line
    ]
    while more := set().union(*(loads for stores, loads in bindings if stores & read)) - read:
        read = read | more
    return read


def read_by(filename: str, line: int) -> set[Path]:
    """The statement that holds the line, without its blocks."""
    return set(filter(None, map(_path, syntax.references(filename, line))))


def lines_that_set(filename: str, name: str) -> list[int]:
    """A variable, an attribute or a key of that name, to something other than None."""
    return [
        node.lineno
        for node in ast.walk(syntax.parse(filename))
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr))
        if getattr(node.value, "value", node.value) is not None
        if any(path[-1] == name for path in _paths(node, ast.Store))
    ]


def read(path: Path, variables: Mapping[str, object], missing: object = None) -> object:
    """None of the user's code runs."""
    value = variables.get(path[0], missing)
    for step in path[1:]:
        value = value.get(step, missing) if type(value) is dict else inspect.getattr_static(value, step, missing)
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
