"""Makes a target of a cell's body and the notebook variables that it uses."""

import ast
import types
from typing import Any

from ddp_notebook import _sources
from ddp_notebook._errors import WrongCall
from ddp_notebook._rank.targets import FILLED_IN, Cell

MAGIC = "%%ddp_trial"


def cell_target(source: str, namespace: dict[str, Any]) -> Cell:
    """`source` is the cell without its first line. Its value is that of its last expression."""
    name = f"In[{_sources.cell_number() or 0}]"
    filename = f"<ddp_trial {name} {abs(hash(source)):x}>"
    _sources.adopt_cells({filename: (name, f"{MAGIC}\n{source}")})
    try:
        module = ast.parse(f"\n{source}", filename)
        last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
        value = last.value if isinstance(last, ast.Expr) else ast.Constant(None)
        statements = compile(module, filename, "exec", dont_inherit=True)
        expression = compile(ast.fix_missing_locations(ast.Expression(value)), filename, "eval", dont_inherit=True)
    except SyntaxError as error:
        hint = " Magics and shell escapes do not run in ranks." if (error.text or "").lstrip()[:1] in ("%", "!") else ""
        raise WrongCall(f"Line {error.lineno} of the cell is not Python: {error.msg}.{hint}") from None
    wanted = _read_before_set(ast.parse(source)) - set(FILLED_IN)
    return Cell(
        statements, expression, {key: namespace[key] for key in sorted(wanted) if key in namespace}, _host(namespace)
    )


def _host(namespace: dict[str, Any]) -> types.FunctionType:
    """A function over the notebook's globals. Its copy in a rank has the globals of the notebook's other functions."""
    return types.FunctionType((lambda: None).__code__.replace(co_name="<cell>"), namespace)


def _read_before_set(module: ast.Module) -> set[str]:
    """The names that come from the notebook. A stale `model` must not be shipped to a cell that makes its own."""
    wanted: set[str] = set()
    bound: set[str] = set()
    _scan(module.body, bound, wanted)
    return wanted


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
