"""Makes a target of a cell's body and the notebook variables that it uses."""

import ast
import types
from typing import Any

from ddp_notebook._code import sources
from ddp_notebook._errors import WrongCall
from ddp_notebook._payload.targets import FILLED_IN, Cell

MAGIC = "%%ddp_trial"


def cell_target(source: str, namespace: dict[str, Any]) -> Cell:
    """`source` is the cell without its first line. Its value is that of its last expression."""
    name = f"In[{sources.cell_number() or 0}]"
    filename = f"<ddp_trial {name} {abs(hash(source)):x}>"
    sources.adopt_cells({filename: (name, f"{MAGIC}\n{source}")})
    try:
        module = ast.parse(f"\n{source}", filename)
        last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
        value = last.value if isinstance(last, ast.Expr) else ast.Constant(None)
        statements = compile(module, filename, "exec", dont_inherit=True)
        expression = compile(ast.fix_missing_locations(ast.Expression(value)), filename, "eval", dont_inherit=True)
        wanted, bound = _names_in(ast.parse(source))
        read_at_once, _ = _names_in(_WithoutBodies().visit(ast.parse(source)))
    except (RecursionError, MemoryError):  # the parser's word for the same
        raise WrongCall(
            "An expression in the cell is nested too deeply, as a sum of hundreds of terms is. Split it into several "
            "statements, or use sum()."
        ) from None
    except SyntaxError as error:
        hint = " Magics and shell escapes do not run in ranks." if (error.text or "").lstrip()[:1] in ("%", "!") else ""
        raise WrongCall(f"Line {error.lineno} of the cell is not Python: {error.msg}.{hint}") from None
    variables = {key: namespace[key] for key in sorted(wanted - set(FILLED_IN)) if key in namespace}
    return Cell(statements, expression, variables, _host(namespace), frozenset(bound - read_at_once))


class _WithoutBodies(ast.NodeTransformer):
    """A function's body reads nothing until it is called."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.body = []
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.body = ast.Constant(None)
        return node


def _host(namespace: dict[str, Any]) -> types.FunctionType:
    """A function over the notebook's globals. Its copy in a rank has the globals of the notebook's other functions."""
    return types.FunctionType((lambda: None).__code__.replace(co_name="<cell>"), namespace)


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
