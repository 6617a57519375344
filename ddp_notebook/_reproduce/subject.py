"""Finds the Python text of what was checked or run, from the magic's line or from the call in the history."""

import ast
import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ddp_notebook._errors import WrongCall
from ddp_notebook._reproduce import effects, history, slicing
from ddp_notebook._reproduce.history import Statement
from ddp_notebook._results.origin import Mention, Origin, Words

_NO_HISTORY = (
    "Cannot reproduce this result: there is no kernel history to take its code from. "
    "Make it in a notebook or in IPython, or run a trial of a script."
)


@dataclass(frozen=True)
class Subject:
    """Expressions for the target and its arguments, and the statements that ran before them."""

    history: Sequence[Statement]
    namespace: Mapping[str, Any]
    target: str = ""
    args: Sequence[str] = ()
    kwargs: Mapping[str, str] = field(default_factory=dict)
    cell: str = ""  # a cell's body, in place of a target
    dropped: tuple[str, ...] = ()  # the shell escapes and magics that were taken out of it
    folder: str = ""  # where a script stands in the reproduction, with a slash at its end
    resumed: "Subject | None" = None  # a function's, with a comparison's `resume_args`

    @property
    def words(self) -> Words:
        return Words(self.target, self.args, self.kwargs)

    @property
    def code(self) -> str:
        """Code that uses all that the run used."""
        own = self.cell or "\n".join(f"({text})" for text in (self.target, *self.args, *self.kwargs.values()) if text)
        return f"{own}\n{self.resumed.code}" if self.resumed else own


def find(origin: Origin, shell: Any) -> Subject:
    found = _found(origin, shell)
    if origin.resumed is None or not found.target:
        return found
    args = [_named(value, found.namespace) for value in origin.resumed.args[len(origin.args) :]]
    changed = {name: value for name, value in origin.resumed.kwargs.items() if value != origin.kwargs.get(name)}
    kwargs = {name: _named(value, found.namespace) for name, value in changed.items()}
    return replace(found, resumed=replace(found, args=[*found.args, *args], kwargs={**found.kwargs, **kwargs}))


def _found(origin: Origin, shell: Any) -> Subject:
    if origin.form == "script":
        return Subject((), {})
    if shell is None or origin.cell is None or not any(shell.history_manager.input_hist_parsed):
        raise WrongCall(_NO_HISTORY)
    namespace, ran = shell.user_ns, history.statements(shell, origin.cell)
    here = [index for index, statement in enumerate(ran) if statement.cell == ran[-1].cell]
    if origin.source:
        typed = [i for i in here if any(m.startswith("%ddp_") and origin.source in m for m in ran[i].dropped)]
        return _typed(origin, ran[: typed[-1]] if typed else ran, shell)
    calls = [(index, call) for index in here for call in _our_calls(ran[index], namespace)]
    # With several calls in one cell, prefer the one whose first argument is still this object.
    calls.sort(key=lambda entry: origin.target.means(slicing.resolve(effects.dotted(entry[1][0]), namespace)))
    if calls:
        index, (target, args, kwargs) = calls[-1]
        return Subject(ran[:index], namespace, ast.unparse(target), _items(args, origin), _entries(kwargs, origin))
    positional = [_named(value, namespace) for value in origin.args]
    named = {name: _named(value, namespace) for name, value in origin.kwargs.items()}
    return Subject(ran, namespace, _named(origin.target, namespace), positional, named)


def _typed(origin: Origin, ran: Sequence[Statement], shell: Any) -> Subject:
    if origin.form == "cell":
        cells = (shell.transform_cell(cell) for cell in (*origin.earlier, origin.source))
        body = [statement for cell in cells for statement in history.parse(shell, cell, 0)]
        dropped = tuple(escape for statement in body for escape in statement.dropped)
        return Subject(ran, shell.user_ns, cell="\n".join(statement.text for statement in body), dropped=dropped)
    node = ast.parse(origin.source, mode="eval").body
    if origin.form != "call" or not isinstance(node, ast.Call):
        return Subject(ran, shell.user_ns, ast.unparse(node))
    keywords = ast.Call(ast.Name("dict"), [], node.keywords)
    args = _items(ast.Tuple(node.args), origin)
    return Subject(ran, shell.user_ns, ast.unparse(node.func), args, _entries(keywords, origin))


def _our_calls(statement: Statement, namespace: Mapping[str, Any]) -> list[tuple[ast.expr, Any, Any]]:
    """The target, `args` and `kwargs` of each call of ours whose names mean the same outside the statement."""
    found = []
    local = effects.of(statement.node)
    is_simple = isinstance(statement.node, (ast.Expr, ast.Assign, ast.AnnAssign, ast.Assert))
    for node in ast.walk(statement.node) if is_simple else ():
        callee = slicing.resolve(effects.dotted(node.func), namespace) if isinstance(node, ast.Call) else None
        if isinstance(node, ast.Call) and inspect.isfunction(callee) and slicing.is_ours(callee):
            given = dict(zip(("target", "args", "kwargs"), node.args, strict=False))
            given |= {keyword.arg or "": keyword.value for keyword in node.keywords}
            target = given.get("target", given.get("obj"))
            is_plain = target is not None and not isinstance(target, ast.Starred) and "" not in given
            if callee.__name__ in ("check", "trial", "compare") and is_plain and effects.of(node).reads <= local.reads:
                found.append((given.get("target") or given["obj"], given.get("args"), given.get("kwargs")))
    return found


def _items(args: ast.expr | None, origin: Origin) -> list[str]:
    if isinstance(args, (ast.Tuple, ast.List)) and not any(isinstance(item, ast.Starred) for item in args.elts):
        return [ast.unparse(item) for item in args.elts]
    return [_selected(args, index) for index in range(len(origin.args))] if args else []


def _entries(kwargs: ast.expr | None, origin: Origin) -> dict[str, str]:
    written: dict[Any, ast.expr] = {}
    if isinstance(kwargs, ast.Dict):
        written = {getattr(key, "value", None): value for key, value in zip(kwargs.keys, kwargs.values, strict=True)}
    elif isinstance(kwargs, ast.Call) and effects.dotted(kwargs.func) == ("dict",):
        written = {keyword.arg: keyword.value for keyword in kwargs.keywords}
    if kwargs is None:
        return {}
    return {name: ast.unparse(written[name]) if name in written else _selected(kwargs, name) for name in origin.kwargs}


def _selected(container: ast.expr, key: int | str) -> str:
    return ast.unparse(ast.Subscript(container, ast.Constant(key)))


def _named(value: Mention, namespace: Mapping[str, Any]) -> str:
    """For a call made inside a function or a loop, whose own words mean nothing outside it."""
    if value.literal:
        return value.literal
    if value.owner:
        with contextlib.suppress(WrongCall):
            return f"{_named(value.owner, namespace)}.{value.method}"
    for name, held in list(namespace.items()):
        # A short list may be gone, and another have its address.
        is_it = value.means(held) and (value.items is None or Mention.of(held).items == value.items)
        if is_it and not name.startswith("_"):
            return name
    if value.items is not None:
        items = "".join(f"{_named(item, namespace)}, " for item in value.items)
        return f"({items})" if value.is_a(tuple) else f"[{items}]"
    raise WrongCall(
        f"Cannot reproduce this result: no variable of the notebook holds the {value.type_name} that it used. "
        "Assign it to a variable, and check or run it again from the top level of a cell."
    )
