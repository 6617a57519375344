"""What a statement reads, binds and may change, from its syntax alone."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAY_NOT_RUN = (ast.If, ast.Try, ast.While, ast.Match)
# Functions and methods that only look at what they are given.
_LOOKS = re.compile(
    r"print|pprint|display|len|repr|str|type|id|dir|vars|help|isinstance|hasattr|getattr|callable|sum|min|max|any|all"
    r"|sorted|list|tuple|set|dict|zip|enumerate|range|reversed|format|int|float|bool|deepcopy|dumps?|save|summary"
    r"|info|debug|warning|plot|imshow|hist|scatter|(named_)?(parameters|buffers|children|modules)|state_dict"
    r"|keys|values|items|get|copy|count|index|numel|size|head|describe|tolist|item|(is|get|num)_\w+"
)


@dataclass(frozen=True)
class CallSite:
    path: tuple[str, ...]  # `model.fit` as names; only the last is known where the callee is computed
    receiver: str  # the variable at the root of the callee
    arguments: frozenset[str]  # variables that are passed, whole or in part
    discarded: bool  # it is a statement of its own, so it is there for its effect

    @property
    def only_looks(self) -> bool:
        return bool(self.path and _LOOKS.fullmatch(self.path[-1]))


@dataclass
class Effects:
    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    may_bind: set[str] = field(default_factory=set)  # in a branch, so an earlier value may survive
    stores: set[tuple[str, int]] = field(default_factory=set)  # `a.b.c = 1` is ("a", 2)
    calls: list[CallSite] = field(default_factory=list)
    parts: dict[str, set[str]] = field(default_factory=dict)  # `layer = model.body[0]`: layer is a part of model
    bodies: list["Body"] = field(default_factory=list)  # functions, which run later


@dataclass(frozen=True)
class Body:
    effects: Effects
    parameters: frozenset[str]
    own: frozenset[str]  # its local variables

    def free(self) -> set[str]:
        inner = (name for body in self.effects.bodies for name in body.free())
        return {*self.effects.reads, *inner} - self.own


def of(node: ast.AST) -> Effects:
    reader = _EffectsReader()
    reader.visit(node)
    return reader.effects


def root(node: ast.AST) -> str:
    """The variable that an expression such as `model.body[0].weight` or `model.children()` starts from."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Starred, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def dotted(node: ast.AST) -> tuple[str, ...]:
    """`torch.nn.Linear` as its names. Empty for any other kind of expression."""
    if isinstance(node, ast.Attribute) and (start := dotted(node.value)):
        return (*start, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


def _passed(node: ast.AST) -> Iterator[str]:
    """The variables whose objects the value of `node` may be, hold or be a part of."""
    if isinstance(node, (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.IfExp, ast.BoolOp, ast.keyword)):
        for child in ast.iter_child_nodes(node):
            yield from _passed(child)
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        if node.func.id in ("list", "tuple", "dict", "zip", "enumerate", "reversed", "next", "iter", "getattr", "vars"):
            for argument in node.args:
                yield from _passed(argument)
    elif name := root(node):
        yield name


class _EffectsReader(ast.NodeVisitor):
    """Visits in the order of execution, so that a name which the statement has just bound is not a read."""

    def __init__(self) -> None:
        self.effects = Effects()
        self._branches = 0
        self._discarded: ast.AST | None = None
        self._hidden: set[str] = set()

    def visit(self, node: ast.AST) -> None:
        self._branches += isinstance(node, _MAY_NOT_RUN)
        if isinstance(node, _FUNCTIONS):
            self._function(node)
        elif isinstance(node, _COMPREHENSIONS):
            self._comprehension(node)
        else:
            super().visit(node)
        self._branches -= isinstance(node, _MAY_NOT_RUN)

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Store):
            self._read(node.id)
        if not isinstance(node.ctx, ast.Load):
            self._bind(node.id)

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            depth = sum(isinstance(part, (ast.Attribute, ast.Subscript)) for part in ast.walk(node))
            self.effects.stores.add((root(node), depth))
        self.generic_visit(node)

    visit_Subscript = visit_Attribute

    def visit_Assign(self, node: ast.Assign) -> None:
        for target in node.targets:
            self._assign(target, node.value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.visit(node.annotation)
        if node.value is not None:
            self._assign(node.target, node.value)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self._assign(node.target, node.value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._read(root(node.target))
        self.effects.stores.add((root(node.target), 1))
        self._assign(node.target, node.value)

    def visit_For(self, node: ast.For) -> None:
        self._assign(node.target, node.iter)
        outside = set(self._hidden)
        self._hidden.update(part.id for part in ast.walk(node.target) if isinstance(part, ast.Name))
        for statement in (*node.body, *node.orelse):
            self.visit(statement)
        self._hidden = outside

    def visit_Expr(self, node: ast.Expr) -> None:
        self._discarded = node.value
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        path = dotted(node.func) or ("", getattr(node.func, "attr", ""))
        arguments = frozenset(name for part in (*node.args, *node.keywords) for name in _passed(part))
        self.effects.calls.append(CallSite(path, root(node.func), arguments, node is self._discarded))
        self.generic_visit(node)

    def visit_alias(self, node: ast.alias) -> None:
        self._bind(node.asname or node.name.partition(".")[0])

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        if node.name:
            self._bind(node.name)
        self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        inside = of(ast.Module([*node.body], []))
        for part in (*node.decorator_list, *node.bases, *node.keywords):
            self.visit(part)
        for name in inside.reads:
            self._read(name)
        self.effects.bodies += inside.bodies
        self._bind(node.name)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        self.visit(value)
        self.visit(target)
        for name in _passed(target):
            self.effects.parts.setdefault(name, set()).update(_passed(value))

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> None:
        for part in (*getattr(node, "decorator_list", ()), node.args, getattr(node, "returns", None)):
            if part is not None:
                self.visit(part)
        inside = of(node.body if isinstance(node, ast.Lambda) else ast.Module([*node.body], []))
        parameters = frozenset(part.arg for part in ast.iter_child_nodes(node.args) if isinstance(part, ast.arg))
        shared = {name for part in ast.walk(node) if isinstance(part, ast.Global) for name in part.names}
        inside.reads |= shared
        self.effects.bodies.append(Body(inside, parameters, (parameters | inside.binds | inside.may_bind) - shared))
        if not isinstance(node, ast.Lambda):
            self._bind(node.name)

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> None:
        outside = set(self._hidden)
        for loop in node.generators:
            self.visit(loop.iter)
            self._hidden.update(_passed(loop.target))
            for name in _passed(loop.target):
                self.effects.parts.setdefault(name, set()).update(_passed(loop.iter))
            for condition in loop.ifs:
                self.visit(condition)
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.expr):
                self.visit(part)
        self._hidden = outside

    def _read(self, name: str) -> None:
        if name and name not in self.effects.binds and name not in self._hidden:
            self.effects.reads.add(name)

    def _bind(self, name: str) -> None:
        (self.effects.may_bind if self._branches else self.effects.binds).add(name)
