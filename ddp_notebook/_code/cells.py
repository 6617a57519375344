"""Compiles a cell's body, and reads from its syntax which variables it needs."""

import ast
import functools
import types
from collections.abc import Iterator
from typing import NamedTuple


class Names(NamedTuple):
    wanted: frozenset[str]  # from outside
    own: frozenset[str]  # those that it sets, and does not itself read before


def compiled(text: str, filename: str, class_decorator: str = "") -> tuple[types.CodeType, types.CodeType]:
    """Its statements, and its last expression. The decorator, a name, goes around each class at its top."""
    module = ast.parse(text, filename)
    last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
    value = last.value if isinstance(last, ast.Expr) else ast.Constant(None)
    for statement in module.body if class_decorator else ():
        if isinstance(statement, ast.ClassDef):
            place = statement.decorator_list[0] if statement.decorator_list else statement
            statement.decorator_list.insert(0, ast.copy_location(ast.Name(class_decorator, ast.Load()), place))
    statements = compile(module, filename, "exec", dont_inherit=True)
    return statements, compile(ast.fix_missing_locations(ast.Expression(value)), filename, "eval", dont_inherit=True)


@functools.lru_cache(maxsize=256)
def names(source: str) -> Names:
    wanted, bound = _names_in(ast.parse(source))
    read_at_once, _ = _names_in(_WithoutBodies().visit(ast.parse(source)))
    return Names(frozenset(wanted), frozenset(bound - read_at_once))


def stores(source: str) -> set[str]:
    """The variables to whose items or attributes it assigns, as in `rows[5] = 0` or `config.optimizer.lr *= 2`."""
    found = set()
    for node in run_at_once(source):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            while isinstance(node, (ast.Attribute, ast.Subscript)):
                node = node.value
            found |= {node.id} if isinstance(node, ast.Name) else set()
    return found


def run_at_once(source: str) -> Iterator[ast.AST]:
    return ast.walk(_WithoutBodies().visit(ast.parse(source)))


class _WithoutBodies(ast.NodeTransformer):
    """A function's body reads nothing until it is called."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.body = []
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.body = ast.Constant(None)
        return node


def _names_in(module: ast.Module) -> tuple[set[str], set[str]]:
    """Those that come from the notebook, and those that it sets. A cell that makes its own `model` needs no other."""
    wanted: set[str] = set()
    bound: set[str] = set()
    _scan(module.body, bound, wanted)
    return wanted, bound


def _scan(block: list[ast.stmt], bound: set[str], wanted: set[str]) -> None:
    for statement in block:
        if isinstance(statement, (ast.For, ast.With, ast.If, ast.While)):
            heads = [child for child in ast.iter_child_nodes(statement) if not isinstance(child, ast.stmt)]
            wanted |= {name for head in heads for name in _reads(head)} - bound
            inside = bound | {name for head in heads for name in _writes(head)}
            otherwise = set(bound)
            _scan(statement.body, inside, wanted)
            _scan(getattr(statement, "orelse", []), otherwise, wanted)
            # A loop is taken to run at least once; an `if` only settles what both of its arms set.
            bound |= inside & otherwise if isinstance(statement, ast.If) else inside
        else:
            wanted |= _reads(statement) - bound
            bound |= _writes(statement)


def _reads(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names = {name for child in ast.iter_child_nodes(node) for name in _reads(child)}
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
        body = node.body if isinstance(node.body, list) else [node.body]
        local = {a.arg for a in ast.walk(node.args) if isinstance(a, ast.arg)} | {n for p in body for n in _writes(p)}
        declared = {name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names}
        return (names - (local - declared)) | _reads(node.args)
    if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
        local = {name for clause in node.generators for name in _writes(clause.target)}
        return (names - local) | _reads(node.generators[0].iter)
    return names


def _writes(node: ast.AST) -> set[str]:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return {node.name}
    if isinstance(node, ast.alias):
        return {(node.asname or node.name).partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, (ast.Lambda, ast.comprehension, ast.Try)):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _writes(child)}
